import os
import shutil
import sys
import threading

import jax
import numpy as np
import pytest

from dre_jax import UserError
from dre_jax.core.algorithm import Member, State
from dre_jax.core.leaves import Structure
from dre_jax.errors import TrainingError
from dre_jax.training import checkpoints
from tests.helpers import assert_trees_equal, python


def example(step, size=6):
    values = np.random.default_rng(0).normal(size=(2, size)).astype(np.float32)
    groups = ({"a/b:c/kernel": values + shift} for shift in range(3))
    members = Member(np.int32([0, 1]), *groups, {"totals/n": values})
    return State(np.int32(step), Structure.of({}), {"a/b/kernel": values[0]}, members)


def restored(folder):
    return checkpoints.restore(folder, example(0))


def test_round_trip_in_a_relative_folder_keeps_only_the_newest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = type(tmp_path)("runs/a/checkpoints")
    assert restored(folder) is None
    with checkpoints.background_saving(folder) as save:
        save(example(9, 3))
        save(example(10))
    assert_trees_equal(restored(folder), example(10))
    assert [path.name for path in folder.iterdir()] == ["10"]


@pytest.mark.slow
def test_saved_on_two_devices_and_loaded_on_one(tmp_path):
    code = f"""
import jax, pathlib
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from dre_jax.training import checkpoints
from tests.training.test_checkpoints import example
sharding = NamedSharding(Mesh(jax.devices(), ("member",)), PartitionSpec("member"))
state = example(1)
state = state._replace(members=jax.device_put(state.members, sharding))
assert len(state.members.id.devices()) == 2
checkpoints.save(pathlib.Path({str(tmp_path)!r}), state)
"""
    python(code, env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"})
    assert_trees_equal(restored(tmp_path), example(1))


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint(tmp_path):
    checkpoints.save(tmp_path, example(1))
    message = python(f"""
import pathlib, resource
from dre_jax.errors import TrainingError
from dre_jax.training import checkpoints
from tests.training.test_checkpoints import example
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
try:
    checkpoints.save(pathlib.Path({str(tmp_path)!r}), example(2, 100_000))
except TrainingError as error:
    print(error)
""")
    assert "Earlier checkpoints are intact" in message
    assert_trees_equal(restored(tmp_path), example(1))
    checkpoints.save(tmp_path, example(2))
    assert restored(tmp_path).step == 2


def test_a_disk_without_room_is_named_before_writing(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1_100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    checkpoints.save(tmp_path, example(1))
    with pytest.raises(TrainingError, match="No space left on device"):
        checkpoints.save(tmp_path, example(2, 100_000))
    assert [path.name for path in tmp_path.iterdir()] == ["1"]


def test_damaged_and_newer_checkpoints_are_refused(tmp_path, monkeypatch):
    (tmp_path / "1").mkdir()
    with pytest.raises(UserError, match="damaged"):
        restored(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT_VERSION", 99)
        checkpoints.save(tmp_path, example(2))
    with pytest.raises(UserError, match="format version 99"):
        restored(tmp_path)


def test_an_optimisers_random_key_survives(tmp_path):
    state = example(1)
    keys = jax.random.split(jax.random.key(3))
    state = state._replace(members=state.members._replace(optimizer_state=keys))
    checkpoints.save(tmp_path, state)
    assert (checkpoints.restore(tmp_path, state).members.optimizer_state == keys).all()


def test_saving_goes_on_behind_the_caller_who_still_hears_of_a_failure(tmp_path, monkeypatch):
    returned = threading.Event()

    def save(folder, state):
        raise TrainingError("the caller went on" if returned.wait(60) else "the caller waited")

    monkeypatch.setattr(checkpoints, "save", save)

    def run():
        with checkpoints.background_saving(tmp_path) as start:
            start(example(1))
            returned.set()

    with pytest.raises(TrainingError, match="went on"):
        run()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse some of these names")
@pytest.mark.parametrize("name", ["pets [2024]", "a**?", "a\\b", "gs:", "caf\udce9", "é #1%20"])
def test_a_folder_may_have_any_name(tmp_path, name):
    checkpoints.save(tmp_path / name / "checkpoints", example(1))
    assert_trees_equal(restored(tmp_path / name / "checkpoints"), example(1))


def test_what_orbax_wrote_under_brackets_is_read(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "_is_plain", lambda path: True)
        checkpoints.save(tmp_path / "[1]", example(1, 5000))
    assert_trees_equal(restored(tmp_path / "[1]"), example(1, 5000))


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, capsys):
    for step in (1, 2, 9):
        checkpoints.save(tmp_path, example(step))
    shutil.rmtree(tmp_path / "9/ocdbt.process_0")
    (tmp_path / "9/manifest.ocdbt").unlink()
    assert_trees_equal(restored(tmp_path), example(2))
    assert "9 is damaged. Using the older 2" in capsys.readouterr().out
    checkpoints.save(tmp_path, example(3))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2", "3"]
