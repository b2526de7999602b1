import os
import pickle
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import dre_jax
from tests.helpers import noise, python, trained, trainer

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")


def one_step():
    settings = {"model.width": 16, "train.epochs": 1, "train.precision": "float32"}
    own = trainer(settings, data=noise(8, side=8), module=None)
    return trained(own).members


def test_a_step_gives_the_result_of_the_cpu(tmp_path):
    code = f"""
import pathlib, pickle
from tests.gpu.test_gpu import one_step
pathlib.Path({str(tmp_path / "cpu")!r}).write_bytes(pickle.dumps(one_step()))
"""
    python(code, cwd=Path(__file__).parents[2], env=os.environ | {"JAX_PLATFORMS": "cpu"})
    expected = pickle.loads((tmp_path / "cpu").read_bytes())
    chex.assert_trees_all_close(one_step(), expected, rtol=1e-3, atol=1e-3)


def test_digits_are_learnt_and_the_saved_model_predicts_the_same(tmp_path):
    ensemble = dre_jax.fit("digits", tmp_path)
    assert ensemble.results["test"]["ensemble"]["accuracy"] >= 0.97
    images = noise(5, side=8).train.images()
    loaded = dre_jax.load(tmp_path).predict_proba(images)
    np.testing.assert_allclose(loaded, ensemble.predict_proba(images), atol=1e-4)
