import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dre_jax
from dre_jax.kernels import integers
from tests import published

needs_vnni = pytest.mark.skipif("not integers.is_available()", reason="needs a CPU with VNNI")


@needs_vnni
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 64, 64), (6, 192, 64), (41, 64, 128)])
def test_the_product_is_that_of_the_rounded_factors(rows, inputs, outputs):
    random = np.random.default_rng(rows)
    # Multiples of a row's or a column's step lose nothing, if they span the whole range.
    levels = random.integers(256, size=(rows, inputs))
    weights = random.integers(-127, 128, size=(inputs, outputs))
    levels[:, :2], weights[0] = (0, 255), -127
    zeros = np.resize([100, 0, 255], (rows, 1))  # Some rows have one sign.
    x = np.float32((levels - zeros) * random.uniform(0.01, 2, (rows, 1)))
    kernel = np.float32(weights * random.uniform(0.01, 2, outputs))
    x[3:4], kernel[:, 5], bias = 0, 0, np.float32(random.normal(size=outputs))
    # Less than half a step must be rounded away.
    blurred = x + 0.4 * np.ptp(x, axis=1, keepdims=True) / 255 * np.sign(levels % 255)

    params = integers.packed({"a/kernel": kernel, "a/bias": bias})
    found = integers._product(np.float32(blurred), params["a/packed"], params["a/by_column"])
    expected = np.float64(x) @ kernel + bias
    assert_allclose(found, expected, atol=1e-6 * abs(expected).max())
    assert_allclose(found[:, 5], bias[5])


@needs_vnni
@pytest.mark.slow
def test_a_rounded_trunk_is_stored_and_stays_near_the_exact_one(tmp_path, monkeypatch, capsys):
    images, labels = published.tinted(60, 16)
    fields = {
        "model.pretrained": str(published.transformer(tmp_path / "weights", width=64)),
        "model.depth": 0,
        "model.trunk_precision": "int8",
    }
    rounded = dre_jax.fit(fields, data=(images, labels), workdir=tmp_path / "run")
    assert "no effect" not in capsys.readouterr().out
    stored = dre_jax.load(tmp_path / "run")
    features = stored.network.encode(images[:8])
    assert_array_equal(features, rounded.network.encode(images[:8]))

    monkeypatch.setattr(integers, "is_available", lambda: False)
    elsewhere = dre_jax.load(tmp_path / "run").network
    exact = elsewhere.encode(images[:8])
    assert 1e-4 < np.linalg.norm(features - exact) / np.linalg.norm(exact) < 0.03
    assert elsewhere.trunk.identity != stored.network.trunk.identity
