import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import erf, softmax

import dre_jax
from dre_jax.cpu import blocks
from tests import published

needs_avx2 = pytest.mark.skipif("not blocks.is_available()", reason="needs a CPU with AVX2")
WIDTH, HEADS = 128, 2


def random_block(seed=0):
    random, block = np.random.default_rng(seed), {}
    shapes = dict.fromkeys(("query", "key", "value", "attention_out"), (WIDTH, WIDTH))
    for name, shape in (shapes | {"mlp_in": (WIDTH, 256), "mlp_out": (256, WIDTH)}).items():
        block[f"{name}/kernel"] = random.normal(size=shape) / np.sqrt(shape[0])
        block[f"{name}/bias"] = random.normal(size=shape[1]) / 5
    for part in ("attention", "mlp"):
        for name in ("norm/scale", "norm/bias", "gain"):
            block[f"{part}_{name}"] = random.uniform(-1, 1.5, WIDTH)
    return block


def in_float64(block, x):
    def dense(name, x):
        return x @ block[f"{name}/kernel"] + block[f"{name}/bias"]

    def normed(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * block[f"{name}_norm/scale"] + block[f"{name}_norm/bias"]

    query, key, value = (
        dense(name, normed("attention", x)).reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2)
        for name in ("query", "key", "value")
    )
    mixed = (softmax(query @ key.mT / 8, axis=-1) @ value).swapaxes(1, 2).reshape(x.shape)
    x = x + block["attention_gain"] * dense("attention_out", mixed)
    inner = dense("mlp_in", normed("mlp", x))
    return x + block["mlp_gain"] * dense("mlp_out", inner * (1 + erf(inner / np.sqrt(2))) / 2)


def in_integers(block, x):
    apply = jax.jit(blocks.apply, static_argnums=(2, 3))
    return np.asarray(apply(blocks.packed(block, HEADS), np.float32(x), HEADS, 1e-6))


@needs_avx2
@pytest.mark.parametrize("tokens", [1, 6, 71])
def test_a_block_in_16_bits_is_nearly_exact_and_takes_each_image_alone(tokens):
    block, x = random_block(), np.random.default_rng(1).normal(size=(3, tokens, WIDTH))
    x[0, 0], x[1, -1, 5] = 0, 500  # A blank token, and an outlier as trained networks have.
    found = in_integers(block, x)
    assert_allclose(found, in_float64(block, x), atol=2e-3)
    assert_array_equal(in_integers(block, x[2:]), found[2:])


@needs_avx2
def test_the_largest_sums_do_not_overflow_and_a_nan_is_passed_on():
    block, x = random_block(), np.resize([1.0, -1.0], (2, 9, WIDTH))
    block |= {"mlp_norm/scale": np.ones(WIDTH), "attention_gain": np.zeros(WIDTH)}
    block["mlp_in/kernel"] = np.outer(x[0, 0], np.resize([0.1, -0.1], 256))
    assert_allclose(in_integers(block, x), in_float64(block, x), atol=2e-2)
    x[0, 3, 7] = np.nan
    assert np.isnan(in_integers(block, x)).any(axis=(1, 2)).tolist() == [True, False]


@pytest.mark.slow
@needs_avx2
def test_the_matrix_unit_gives_what_the_vector_units_give(monkeypatch):
    from dre_jax.cpu import amx_loops

    if not amx_loops.is_granted():
        pytest.skip("needs a CPU with AMX")
    block, x = random_block(), np.random.default_rng(1).normal(size=(2, 71, WIDTH))
    with_tiles = in_integers(block, x)
    monkeypatch.setattr(amx_loops, "is_granted", lambda: False)
    assert_allclose(in_integers(block, x), with_tiles, atol=1e-5)


@needs_avx2
@pytest.mark.slow
def test_the_loops_for_avx2_alone():
    plain = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    command = [sys.executable, "-m", "pytest", "-n0", __file__]
    done = subprocess.run(command, env=os.environ | plain, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@needs_avx2
@pytest.mark.slow
def test_a_rounded_trunk_is_stored_and_gives_the_same_answers_elsewhere(tmp_path, monkeypatch):
    images, labels = published.tinted(60, 16)
    fields = {"model.pretrained": str(published.transformer(tmp_path / "weights", width=WIDTH))}
    dre_jax.fit(fields | {"train.epochs": 1}, data=(images, labels), workdir=tmp_path / "run")
    here = dre_jax.load(tmp_path / "run")
    assert here.network.trunk.pack

    monkeypatch.setattr(blocks, "is_available", lambda: False)
    elsewhere = dre_jax.load(tmp_path / "run")
    assert 0 < abs(here.predict_proba(images) - elsewhere.predict_proba(images)).max() < 1e-3
    assert elsewhere.network.trunk.identity != here.network.trunk.identity
