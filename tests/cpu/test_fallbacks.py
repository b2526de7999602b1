"""An optional speed-up never stops a run."""

import importlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import dre_jax
from dre_jax.cpu import compiling as kernels
from tests.helpers import STORED, picture, python


def fail(*_, **__):
    raise ImportError("Numba needs NumPy 1.26")


def test_a_numba_that_does_not_import_counts_as_none(monkeypatch, capsys):
    pytest.importorskip("numba")
    monkeypatch.setattr(importlib, "import_module", fail)
    assert not kernels.has_numba.__wrapped__()
    assert "Numba needs NumPy 1.26" in capsys.readouterr().err


def test_a_function_with_no_place_for_its_cache_is_compiled():
    pytest.importorskip("numba")
    assert kernels.compiled()(eval("lambda x: x + 1"))(1) == 2


def test_loops_that_fail_leave_the_work_to_xla(monkeypatch, capsys):
    pytest.importorskip("numba")
    from dre_jax.cpu import convolution, sparse_loops

    monkeypatch.setattr(convolution, "_apply", fail)
    assert not convolution.loops_work.__wrapped__()
    monkeypatch.setattr(sparse_loops, "run", fail)
    monkeypatch.setattr("dre_jax.inference.engines._BREAK_EVEN", np.inf)
    images = picture(0, (2, 8, 8, 1))
    found, expected = (dre_jax.load(STORED / "run_v1", engine=name) for name in ("auto", "xla"))
    assert_array_equal(found.predict_proba(images), expected.predict_proba(images))
    assert "The sparse engine cannot be used here" in capsys.readouterr().err


@pytest.mark.slow
def test_an_xla_that_refuses_our_calls_still_starts():
    printed = python("""
from dre_jax.cpu import ffi
ffi._API_VERSION = (99, 0)
from dre_jax import cpu
import jax
print(cpu.threshold_search(), jax.numpy.ones(2).sum())
""")
    assert printed.split() == ["None", "2.0"]


def test_cached_loops_are_named_after_all_the_kernels_sources(tmp_path):
    sparse_loops = pytest.importorskip("dre_jax.cpu.sparse_loops")
    copy = shutil.copytree(Path(kernels.__file__).parent, tmp_path / "kernels")
    assert kernels.source_digest(copy) in sparse_loops.run._cache._impl.filename_base
    (copy / "llvm.py").write_text("")
    assert kernels.source_digest.__wrapped__(copy) != kernels.source_digest()
