import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dre_jax
from dre_jax.config.default_recipe import with_default_recipe
from dre_jax.config.loading import given_fields, read_config
from dre_jax.main import main
from dre_jax.runs.folder import RunFolder
from tests.helpers import TINY, Perceptron, flags, noise

NO_METHOD = {name: value for name, value in TINY.items() if name != "method.lam_schedule"}


def test_given_fields_lie_over_the_recipe():
    config = with_default_recipe({"method.allocation": "uniform", "method.members": 5})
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
    assert with_default_recipe(given_fields(source)) == read_config(source)


def test_the_paper_sized_preset_has_the_recipe_and_the_papers_size():
    ours, paper = given_fields("cifar10_auto"), given_fields("cifar10")
    assert given_fields("auto").items() <= ours.items()
    sizes = ("data.name", "model.name", "method.density", "train.epochs", "train.batch_size")
    assert [ours[name] for name in sizes] == [paper[name] for name in sizes]
    assert ours["data.val_size"] > 0


def test_the_command_trains_it_and_its_model_file_is_whole(tmp_path):
    command = ["train", "--workdir", str(tmp_path), *flags(NO_METHOD)]
    assert main(command) == 0
    config = RunFolder(tmp_path).read_config()
    assert given_fields("auto").items() <= given_fields(tmp_path / "config.json").items()
    assert (config.train.epochs, config.method.members) == (4, 3)

    mistakes, ensemble = np.load(tmp_path / "mistakes.npz"), dre_jax.load(tmp_path)
    logits = np.load(tmp_path / "predictions.npz")["logits"][:, mistakes["rows"]]
    assert_allclose(ensemble.member_logits(mistakes["images"]), logits, atol=1e-4)
    assert [member["lam"] for member in ensemble.results["test"]["members"]] == ["inf"] * 3
    assert main(command) == 0


def test_a_run_begun_before_the_recipe_goes_on_without_it(tmp_path):
    settings = {"train.epochs": 2, "data.val_size": 0}
    given = {"data": noise(16), "module": Perceptron()}
    first = dre_jax.fit(settings | {"method.name": "dre"}, tmp_path, **given)
    stored = json.loads((tmp_path / "config.json").read_text())
    del stored["config"]["method"]["learned_affine"]
    (tmp_path / "config.json").write_text(json.dumps(stored))
    (tmp_path / "results.json").unlink()
    assert dre_jax.fit(settings, tmp_path, **given).results["test"] == first.results["test"]
