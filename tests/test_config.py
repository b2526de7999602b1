import math

import pytest

import dre_jax
from dre_jax import UserError
from dre_jax.config.fields import presets, read_config


@pytest.mark.parametrize("text", ["(inf,10,500)", "[inf, 10, 500]", "inf,10,500,", "inf 10 5e2"])
def test_lams_from_the_command_line(text):
    assert read_config(None, {"method.lams": text}).method.lams == (math.inf, 10, 500)


def test_text_takes_the_fields_type():
    texts = {"data.val_size": "0.1", "data.train_size": "500", "augment.flip": "False"}
    config = read_config("cifar10", texts | {"data.mean": "None", "data.name": "123"})
    assert (config.data.val_size, config.data.train_size, config.data.mean) == (0.1, 500, None)
    assert config.augment.flip is False
    assert config.data.name == "123"


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("train.epoch", 3, "Did you mean 'train.epochs'"),
        ("epochs", 3, "Did you mean 'train.epochs'"),
        ("method.density", 0, r"in \(0, 1\]"),
        ("method.density", 9, "0.09 for 9%"),
        ("method.density", "nan", r"in \(0, 1\]"),
        ("method.lams", (math.inf, 0), "above 0"),
        ("method.lams", "()", "at least one"),
        ("method.allocation", "ERK!", "uniform, erk"),
        ("train.epochs", 2.5, "whole number"),
        ("train.epochs", "inf", "whole number"),
        ("train.epochs", True, "whole number"),
        ("data.val_size", 1.5, "a count of examples, or a share"),
        ("augment.flip", "maybe", "true or false"),
    ],
)
def test_bad_values_are_named(name, value, cause):
    with pytest.raises(UserError, match=cause):
        read_config({name: value})


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = 1", "must define get_config"),
        ("def get_config():\n    return 1 / 0", "line 2 failed: ZeroDivisionError"),
        ("def get_config(:", "SyntaxError"),
        (
            "import dre_jax\ndef get_config():\n c = dre_jax.get_config()\n"
            " c.train.lr = 1\n return c",
            "Unknown config field 'train.lr'",
        ),
    ],
)
def test_broken_config_files(tmp_path, source, cause):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UserError, match=cause):
        read_config(tmp_path / "mine.py")


@pytest.mark.parametrize("name", presets())
def test_presets_survive_a_round_trip(name):
    assert read_config(dre_jax.get_config(name)) == read_config(name)


def test_json_is_known_in_any_letter_case(tmp_path):
    (tmp_path / "c.JSON").write_text('{"train": {"epochs": 3}}')
    assert read_config(tmp_path / "c.JSON").train.epochs == 3
