"""The default recipe, which `fit` and `dre-jax train --data PATH` use. docs/results.md says why.

    dre-jax train --config auto --data PATH

The network, the batch and the epochs are chosen from the data.
"""


def get_config():
    return {
        "method.name": "sne",
        "method.allocation": "capped_erk",
        "method.learned_affine": True,
        "train.schedule": "one_cycle",
        "train.nesterov": True,
        "eval.calibrator": "shrunk_ts",
    }
