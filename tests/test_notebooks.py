"""The notebooks' first cell, with stand-ins for Colab and pip. .ci/run executes them whole."""

import importlib.util
import json
import subprocess
import sys
import types
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
CELLS = {"".join(json.loads(path.read_bytes())["cells"][1]["source"]) for path in NOTEBOOKS}
WHEEL = "dre_jax-0.1.0-py3-none-any"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def pip(command, **_):
        asked.append(command[-1].removeprefix(f"{tmp_path.resolve()}/"))
        return subprocess.CompletedProcess(command, 0)

    def run(source="", uploaded=None):
        def upload():
            return {name: Path(name).touch() for name in uploaded}

        with monkeypatch.context() as patch:
            patch.setattr(importlib.util, "find_spec", lambda name: None)
            patch.setattr(subprocess, "run", pip)
            for name in ("google.colab", "google.colab.files") if uploaded is not None else ():
                patch.setitem(sys.modules, name, types.SimpleNamespace(upload=upload))
            (cell,) = CELLS
            exec(cell.replace('SOURCE = ""', f"SOURCE = {source!r}"), {})
        return asked.pop()

    asked = []
    monkeypatch.chdir(tmp_path)
    return run


def test_it_installs_from_an_upload_or_an_address(install):
    assert install(" https://example.org/a/dre_jax ") == "git+https://example.org/a/dre_jax"
    assert install("git+ssh://example.org/a.git") == "git+ssh://example.org/a.git"
    assert install(uploaded=["main.zip"]) == "main.zip"
    assert install(uploaded=[f"{WHEEL} (1).whl"]) == f"{WHEEL}.whl"
    assert install() == f"{WHEEL}.whl"  # It is there already, so nothing is asked for.


@pytest.mark.parametrize("uploaded", [None, []])
def test_without_either_it_says_what_to_give(install, uploaded):
    with pytest.raises(RuntimeError, match=r"Upload its wheel .* git address"):
        install(uploaded=uploaded)
