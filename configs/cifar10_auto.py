"""The default recipe at the size of the DRE paper's: three 3% sub-networks of a random ResNet-50.

    python -m dre_jax.main --config configs/cifar10_auto.py

It needs a GPU, and has not been run at this size. 5,000 training images are held out to calibrate.
"""

import dre_jax


def get_config():
    config, paper = dre_jax.get_config("auto"), dre_jax.get_config("cifar10")
    for section in ("data", "augment", "model"):
        config[section] = paper[section]
    config.data.val_size = 5000
    config.method.density = paper.method.density
    config.train.epochs = paper.train.epochs
    config.train.batch_size = paper.train.batch_size
    config.eval.bins = paper.eval.bins
    return config
