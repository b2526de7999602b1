"""The default recipe for photos: masks over the top of DINOv2. See docs/photos.md.

    dre-jax train --data PATH

The epochs are chosen from the data, and model.tokens from the network.
"""


def get_config():
    return {
        "model.pretrained": "facebook/dinov2-small",
        "data.out_of_fold": True,
        "method.name": "sne",
        "train.optimizer": "adamw",
        "train.learning_rate": 2e-4,
        "train.schedule": "one_cycle",
        "train.weight_decay": 0.0,
        "eval.calibrator": "shrunk_ts",
    }
