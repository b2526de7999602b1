import os
import pickle
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import dre_jax
from dre_jax.core.masks import joint_search, keep_cut
from dre_jax.models.layers import attention
from tests.helpers import noise, python, trained, trainer

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "gpu" and "DRE_GPU_TESTS_ANYWHERE" not in os.environ,
    reason="needs an NVIDIA GPU",
)


@pytest.fixture
def as_users_run_it():
    """The other tests force full precision; by default float32 is TF32 from Ampere on."""
    with jax.default_matmul_precision("default"):
        yield


def one_step(**train):
    settings = {"model.width": 16, "train": {"epochs": 1, "precision": "float32", **train}}
    return trained(trainer(settings, data=noise(8, side=8), module=None)).members


def first_losses(precision):
    settings, records = {"model.width": 16, "train.epochs": 1, "train.precision": precision}, []
    trained(trainer(settings, data=noise(8, side=8), module=None), epoch_done=records.append)
    return [member["loss"] for member in records[0]["members"]]


@pytest.fixture(scope="module")
def on_the_cpu(tmp_path_factory):
    path = tmp_path_factory.mktemp("cpu") / "results"
    code = f"""
import pathlib, pickle
from tests.gpu.test_gpu import first_losses, one_step
pathlib.Path({str(path)!r}).write_bytes(pickle.dumps((one_step(), first_losses("float32"))))
"""
    python(code, cwd=Path(__file__).parents[2], env=os.environ | {"JAX_PLATFORMS": "cpu"})
    return pickle.loads(path.read_bytes())


@pytest.mark.parametrize("chunk", [1, 3])
def test_in_full_precision_a_step_gives_the_result_of_the_cpu(on_the_cpu, chunk):
    chex.assert_trees_all_close(one_step(member_chunk=chunk), on_the_cpu[0], rtol=1e-3, atol=1e-3)


@pytest.mark.usefixtures("as_users_run_it")
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 5e-3), ("bfloat16", 3e-2)])
def test_in_the_default_precisions_the_loss_is_near_the_cpus(on_the_cpu, precision, tolerance):
    assert_allclose(first_losses(precision), on_the_cpu[1], rtol=tolerance)


def test_the_largest_layers_keep_the_entries_that_numpy_keeps():
    scores = [np.float32(np.random.default_rng(0).normal(size=n)) for n in (2_359_296, 1728)]
    counts = [70_779, 52]
    cuts = jax.jit(lambda own: joint_search(own, counts))(scores)
    for own, count, cut in zip(scores, counts, cuts, strict=True):
        expected = np.sort(np.argsort(-abs(own), kind="stable")[:count])
        np.testing.assert_array_equal(np.flatnonzero(keep_cut(own, cut)), expected)


@pytest.mark.usefixtures("as_users_run_it")
def test_digits_are_learnt_and_the_saved_model_predicts_the_same(tmp_path):
    ensemble = dre_jax.fit("digits", tmp_path)
    assert ensemble.results["test"]["ensemble"]["accuracy"] >= 0.97
    images = noise(5, side=8).train.images()
    loaded = dre_jax.load(tmp_path).predict_proba(images)
    assert_allclose(loaded, ensemble.predict_proba(images), atol=1e-3)


@pytest.mark.usefixtures("as_users_run_it")
def test_attention_in_bfloat16_is_near_numpys():
    query, key, value = np.random.default_rng(0).normal(size=(3, 2, 64, 4, 64))
    weights = softmax(np.einsum("bqhd,bkhd->bhqk", query, key) / 8, axis=-1)
    found = jax.jit(attention)(*(jax.numpy.bfloat16(each) for each in (query, key, value)))
    assert_allclose(np.float32(found), np.einsum("bhqk,bkhd->bqhd", weights, value), atol=0.03)
