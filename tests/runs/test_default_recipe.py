import numpy as np
import pytest
from scipy.special import softmax
from sklearn.calibration import calibration_curve

import dre_jax
from dre_jax.config.fields import differences, given_fields, read_config
from dre_jax.runs.planning.plan import make_plan
from dre_jax.runs.planning.resolve import requested_config
from tests.helpers import Perceptron, noise


def test_given_fields_lie_over_the_recipe():
    config = requested_config({"method.allocation": "uniform", "method.members": 5}).config
    assert (config.method.allocation, config.method.members) == ("uniform", 5)
    assert (config.method.name, config.eval.calibrator) == ("sne", "shrunk_ts")


@pytest.mark.parametrize(
    "source",
    [
        {"method.name": "dre"},
        {"method": {"lams": (np.inf, 10, 500)}},
        {"method.lam_schedule": "constant"},
        {"method.stop_gradient": False},
        dre_jax.get_config(),
        "cifar10",
    ],
)
def test_a_config_that_chooses_a_method_or_lams_gets_none_of_it(source):
    changed = differences(requested_config(given_fields(source)).config, read_config(source))
    assert not changed


def backbone(given, data, stored=None):
    config = make_plan(requested_config(given, stored, data), data).config
    return (config.model.name, config.model.width, config.model.stem), config


@pytest.mark.parametrize(
    ("given", "side", "classes", "expected"),
    [
        ({}, 28, 3, ("whitened_net", 32, "strided")),
        ({}, 32, 21, ("whitened_net", 64, "strided")),
        ({}, 16, 3, ("resnet8", None, "cifar")),
        ({}, 48, 21, ("resnet8", 64, "imagenet")),
        ({"model.width": 8}, 32, 3, ("resnet8", 8, "strided")),
        ({"method.name": "dre"}, 32, 3, ("resnet8", None, "strided")),
        ({"model.name": "whitened_net"}, 32, 3, ("whitened_net", None, "cifar")),
        (
            {"model.name": "whitened_net", "train.minutes": 9},
            32,
            3,
            ("whitened_net", None, "cifar"),
        ),
        (
            {"model.name": "whitened_net", "train.minutes": 1e-5},
            32,
            3,
            ("whitened_net", 32, "strided"),
        ),
        ({"model.name": "resnet9", "model.stem": "cifar"}, 32, 3, ("resnet9", None, None)),
    ],
)
def test_the_chosen_backbone(given, side, classes, expected):
    assert backbone(given, noise(63, classes, side))[0] == expected


def test_a_run_keeps_the_backbone_that_it_began_on():
    data = noise(63, side=32)
    assert backbone({}, data, {"model.name": "resnet8"})[0][0] == "resnet8"


@pytest.mark.slow
def test_the_default_ends_calibrated_where_its_members_are_not():
    # A third of these labels cannot be learnt, so members that memorise them are over-confident.
    random = np.random.default_rng(0)
    classes = random.integers(3, size=4300)
    images = np.uint8(
        random.integers(128, size=(4300, 4, 4, 1)) + 40 * classes[:, None, None, None]
    )
    labels = np.where(random.random(4300) < 0.5, random.integers(3, size=4300), classes)
    data = {"x_train": images[:1300], "y_train": labels[:1300]}
    data |= {"x_test": images[1300:], "y_test": labels[1300:]}
    settings = {"data.val_size": 1100, "train.epochs": 100, "method.density": 1.0, "augment.pad": 0}
    ensemble = dre_jax.fit(
        settings | {"train.validate_every": 0}, data=data, module=Perceptron(hidden=512)
    )

    def error(probs):
        shares = probs.argmax(axis=-1) == labels[1300:]
        right, said = calibration_curve(shares, probs.max(axis=-1), n_bins=5, strategy="quantile")
        return np.abs(right - said).mean()

    before = error(softmax(ensemble.member_logits(images[1300:]).mean(axis=0), axis=-1))
    after = error(ensemble.predict_proba(images[1300:]))
    assert after < 0.05 < 0.12 < before, (before, after)


def test_images_from_an_iterator_are_read_once():
    data = (iter(noise(40).train.images()), [0, 1] * 20)
    ensemble = dre_jax.fit({"train.epochs": 1}, data=data, module=Perceptron(classes=2))
    assert ensemble.results["audit"]["examples"] == 40
