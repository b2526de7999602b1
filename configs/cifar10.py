"""The DRE paper's CIFAR-10 recipe: three 3% sub-networks of a random ResNet-50.

    python -m dre_jax.main --config configs/cifar10.py

It needs a GPU: 200 epochs take weeks on two CPU cores. For a CPU, use cifar10_fast. From Ampere on
it computes in bfloat16; for the paper's float32, add --config.train.precision=float32.

For the paper's other tests: dre-jax evaluate runs/cifar10 --shift cifar10_c --open-set svhn
--open-set-share 0.2.
"""

import math

import dre_jax


def get_config():
    config = dre_jax.get_config()

    config.data.name = "cifar10"
    config.data.val_size = 0
    config.data.mean = (0.491, 0.482, 0.447)
    config.data.std = (0.247, 0.243, 0.262)
    config.augment.pad = 4
    config.augment.flip = True

    config.model.name = "resnet50"
    config.model.stem = "cifar"

    config.method.name = "dre"
    config.method.lams = (math.inf, 10.0, 500.0)
    config.method.lam_schedule = "cosine"
    config.method.stop_gradient = False
    config.method.density = 0.09
    config.method.allocation = "uniform"
    config.method.weights = "signed_constant"
    config.method.score_scale = 1.0
    config.method.same_scores = True

    config.train.epochs = 200
    config.train.batch_size = 128
    config.train.learning_rate = 0.1
    config.train.schedule = "cosine_by_epoch"
    config.train.momentum = 0.9
    config.train.weight_decay = 1e-4

    config.eval.bins = 10
    return config
