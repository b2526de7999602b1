import os
import sys

import numpy as np
import pytest

from dre_jax import UserError
from dre_jax.methods.interface import Member, State
from dre_jax.training import checkpoints
from tests.helpers import assert_trees_equal, python


def example(size=6):
    values = np.random.default_rng(0).normal(size=(2, size)).astype(np.float32)
    groups = ({"a/b/kernel": values + shift} for shift in range(3))
    return State({"a/b/kernel": values[0]}, Member(np.int32([0, 1]), *groups, {}, {"n": values}))


def test_round_trip_in_a_relative_folder_keeps_only_the_newest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = type(tmp_path)("runs/a/checkpoints")
    assert checkpoints.restore(folder) is None
    checkpoints.save(folder, 9, example(3))
    checkpoints.save(folder, 10, example())
    assert_trees_equal(checkpoints.restore(folder), (10, example()))
    assert [path.name for path in folder.iterdir()] == ["10"]


def test_saved_on_two_devices_and_loaded_on_one(tmp_path):
    code = f"""
import jax, pathlib
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from dre_jax.training import checkpoints
from tests.training.test_checkpoints import example
sharding = NamedSharding(Mesh(jax.devices(), ("member",)), PartitionSpec("member"))
state = jax.device_put(example(), sharding)
assert len(state.members.id.devices()) == 2
checkpoints.save(pathlib.Path({str(tmp_path)!r}), 1, state)
"""
    python(code, env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"})
    assert_trees_equal(checkpoints.restore(tmp_path), (1, example()))


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_full_disk_leaves_the_last_checkpoint(tmp_path):
    checkpoints.save(tmp_path, 1, example())
    message = python(f"""
import pathlib, resource
from dre_jax.errors import TrainingError
from dre_jax.training import checkpoints
from tests.training.test_checkpoints import example
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
try:
    checkpoints.save(pathlib.Path({str(tmp_path)!r}), 2, example(100_000))
except TrainingError as error:
    print(error)
""")
    assert "Earlier checkpoints are intact" in message
    assert_trees_equal(checkpoints.restore(tmp_path), (1, example()))
    checkpoints.save(tmp_path, 2, example())
    assert checkpoints.restore(tmp_path)[0] == 2


def test_damaged_and_newer_checkpoints_are_refused(tmp_path, monkeypatch):
    (tmp_path / "1").mkdir()
    with pytest.raises(UserError, match="damaged"):
        checkpoints.restore(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT_VERSION", 99)
        checkpoints.save(tmp_path, 2, example())
    with pytest.raises(UserError, match="format version 99"):
        checkpoints.restore(tmp_path)
