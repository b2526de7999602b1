import os
import subprocess
import sys

import pytest

from dre_jax.main import main
from tests.helpers import TINY, flags, refusal


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--config digits --config.train.epochz=3", "Did you mean 'train.epochs'?"),
        ("--config digits --config.method.density 1.5", "method.density must be in (0, 1]"),
        ("--config digits --config.method.lams=(inf,-1,5)", "method.lams must be above 0"),
        ("--config digits --config.method.name=dr", "Did you mean 'dre'?"),
        ("--config digits --config.model.name=resnet51", "Unknown model.name 'resnet51'"),
        ("--config digits --config.data.name=cifar11", "Did you mean 'cifar1"),
        ("--config digits --config.data.train_size=9999", "only 1,238 examples"),
        ("--config digits --config.data.mean=1,2,3", "data.mean has 3 values"),
        ("--config.data.val_size=0 --config.eval.order=joint", "this run has none"),
        ("--config.eval.order=joint --config.eval.calibrator=ets", "fits one temperature"),
        ("train --config missing.py", "There is no config file missing.py"),
        ("train --config configs/digits.py", "For the preset, write digits"),
        ("train --config digit", "Did you mean 'digits'?"),
        ("trian", "Did you mean 'train'?"),
        ("train --epochs 3", "unrecognized arguments"),
        ("calibrate a.npz --out b --config.seed=1", "takes no --config"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(
    arguments, cause, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert cause in refusal(capsys, *arguments.split())
    assert list(tmp_path.iterdir()) == []


def test_the_default_folder_is_named_after_the_config(finished_run, tmp_path, monkeypatch, capsys):
    (tmp_path / "tiny.py").write_text(f"def get_config():\n    return {TINY!r}\n")
    (tmp_path / "runs").symlink_to(finished_run[0].parent)
    monkeypatch.chdir(tmp_path)
    assert main(["--config", "tiny.py", *flags({"train.member_chunk": 3})]) == 0
    assert "runs/tiny holds this run, finished" in capsys.readouterr().out


@pytest.mark.slow
def test_the_second_start_compiles_no_step(tmp_path):
    def compiled_and_loaded(folder):
        command = [sys.executable, "-m", "dre_jax.main", "--workdir", folder, *flags(quick)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        patterns = ("CACHE MISS for 'jit_member_steps'", "cache hit for 'jit_member_steps'")
        return [done.stderr.count(pattern) for pattern in patterns]

    quick = TINY | {"train.epochs": 1, "data.val_size": 0, "method.lams": (10,)}
    logging = {"JAX_LOG_COMPILES": "1", "JAX_EXPLAIN_CACHE_MISSES": "1"}
    environment = os.environ | logging | {"XDG_CACHE_HOME": str(tmp_path)}
    assert compiled_and_loaded(tmp_path / "first") == [1, 0]
    assert compiled_and_loaded(tmp_path / "second") == [0, 1]
