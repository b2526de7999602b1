import gc
import os
import subprocess
import sys

import hypothesis
import jax
import pytest
import requests

import dre_jax
from dre_jax import xla
from tests.helpers import TINY, plots

jax.config.update("jax_numpy_rank_promotion", "raise")
# Known answers are exact only in full precision, which GPUs do not use by default.
jax.config.update("jax_default_matmul_precision", "highest")
# Most of the tests' time is compiling. The first flag takes a third off, and the others half of the
# rest. XLA ends the process if it does not know a flag, so they are tried in another.
if "XLA_FLAGS" not in os.environ:
    os.environ["XLA_FLAGS"] = plain = "--xla_backend_optimization_level=0"
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
    os.environ["XLA_FLAGS"] += " --xla_cpu_parallel_codegen_split_count=1"
    probe = [sys.executable, "-c", "import jax; jax.devices('cpu')"]
    if subprocess.run(probe, capture_output=True).returncode:
        os.environ["XLA_FLAGS"] = plain
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["MPLBACKEND"] = "Agg"
# Several test processes share one GPU.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

hypothesis.settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _own_folders(tmp_path_factory):
    """Keep the tests away from the user's data and cache."""
    with pytest.MonkeyPatch.context() as patch:
        cache = tmp_path_factory.mktemp("cache")
        patch.setattr("platformdirs.user_cache_path", lambda name: cache / name)
        patch.setenv("XDG_CACHE_HOME", str(cache))
        patch.setenv("HF_HUB_CACHE", str(cache / "hub"))
        patch.delenv("DRE_DATA_DIR", raising=False)
        patch.setattr("dre_jax.inference.cost._TIMING_SECONDS", 1e-9)
        # Many tests compile the same functions.
        jax.config.update("jax_compilation_cache_dir", str(cache / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)
        with plots(are_drawn=False):
            yield


@pytest.fixture(scope="module", autouse=True)
def _settled_objects():
    """Each collection would else walk all that JAX has imported and cached so far."""
    gc.freeze()


@pytest.fixture
def optimised(monkeypatch):
    """For long training, which the flag above would make ten times as slow."""
    options = (xla._cpu_options() or {}) | {"xla_backend_optimization_level": 3}
    monkeypatch.setattr(xla, "_cpu_options", lambda: options)


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """The folder of an uninterrupted TINY run, and its ensemble. Tests must not change it."""
    folder = tmp_path_factory.mktemp("runs") / "tiny"
    with plots(are_drawn=True):
        return folder, dre_jax.fit(TINY, folder)


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """No test may download anything, except from its own server on loopback."""
    send = requests.Session.request

    def request(session, method, url, **options):
        if not url.startswith("http://127.0.0.1:"):
            raise requests.ConnectionError(url)
        session.trust_env = False
        return send(session, method, url, **options)

    monkeypatch.setattr(requests.Session, "request", request)
