"""Simulated devices and real processes. This file is also the program that they run."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest

import dre_jax
from dre_jax import hosts
from dre_jax.runs.folder import RunFolder
from dre_jax.training import checkpoints
from dre_jax.training.dispatch import Timetable
from dre_jax.training.mesh import DeviceMesh
from tests.helpers import Perceptron, noise, plots, refusal, trained, trainer

# A string, since processes must join each other before they touch a device.
pytestmark = pytest.mark.skipif("jax.default_backend() != 'cpu'")

# A small lam and mixup make every example depend on those in the other shards.
SETTINGS = {"train.batch_size": 8, "augment.mixup": 1.0, "method.density": 0.8}
MESHES = {
    (1, 4): {"method.lams": (np.inf, 0.5, 2)},
    (2, 2): {"method.lams": (0.5, 2)},
    (4, 1): {"method.lams": (np.inf, 0.5, 2, 5), "method.density": 1.0},
}
RUN = {"method.lams": (0.5,), "train.batch_size": 8, "train.epochs": 3, "data.val_size": 0}
RUN["train.checkpoint_every"] = 1


class Convolution(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Conv(8, (3, 3))(images))
        return nn.Dense(3)(nn.tanh(x).mean(axis=(1, 2)))


def train_for(mesh):
    # 19 examples leave a last batch of 3, which the data axis does not divide.
    data = noise(19 if mesh == (1, 4) else 16)
    own = trainer(SETTINGS | MESHES[mesh], data=data, module=Convolution())
    with mock.patch.object(type(own), "steps_per_dispatch", 2 if mesh == (2, 2) else 1):
        return own.mesh.devices.shape, trained(own).members


@plots(are_drawn=False)
def fit(folder):
    dre_jax.fit(RUN, folder, data=noise(16), module=Perceptron())


def spawn(*arguments, devices=1):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, "-m", "tests.training.test_many_devices", *map(str, arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, **streams)


@contextlib.contextmanager
def two_processes(folder, blow=0):
    """A run whose second process gets the signal ``blow`` in epoch 3."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with spawn(folder, port, 0, int(blow)) as first, spawn(folder, port, 1, int(blow)) as second:
        try:
            yield first, second
        finally:
            first.kill()
            second.kill()


def outputs(processes):
    return [process.communicate(timeout=240)[0] for process in processes]


def assert_is_the_single_device_run(folder):
    fit(folder.with_name("single"))
    ours, single = RunFolder(folder), RunFolder(folder.with_name("single"))
    states = (checkpoints.read(each.checkpoints) for each in (ours, single))
    chex.assert_trees_all_close(*states, rtol=1e-3, atol=1e-5)
    epochs = (
        [epoch["members"][0]["loss"] for epoch in run.read_epochs()] for run in (ours, single)
    )
    np.testing.assert_allclose(*epochs, rtol=1e-4)


@pytest.mark.parametrize(
    ("members", "devices", "shape"),
    [(3, 1, (1, 1)), (3, 8, (1, 8)), (3, 6, (3, 2)), (30, 4, (2, 2))],
)
def test_the_mesh_uses_every_device(members, devices, shape):
    assert DeviceMesh.of(members, range(devices)).devices.shape == shape


@pytest.mark.slow
def test_four_devices_give_the_result_of_one(tmp_path):
    process = spawn(tmp_path / "states", devices=4)
    expected = [train_for(mesh)[1] for mesh in MESHES]
    output = process.communicate()[0]
    assert process.returncode == 0, output
    meshes, states = zip(*pickle.loads((tmp_path / "states").read_bytes()), strict=True)
    assert list(meshes) == list(MESHES)
    chex.assert_trees_all_close(list(states), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_killing_one_of_two_processes_loses_no_finished_epoch(tmp_path):
    with two_processes(tmp_path / "run", signal.SIGKILL) as (first, second):
        assert second.wait(timeout=240) == -signal.SIGKILL
        assert any("Start all of them again to resume" in line for line in first.stdout)
    with two_processes(tmp_path / "run") as processes:
        texts = outputs(processes)
    assert [process.returncode for process in processes] == [0, 0], texts
    assert "Resuming after step 4 of 6" in texts[0]
    assert_is_the_single_device_run(tmp_path / "run")


@pytest.mark.slow
def test_a_signal_to_one_process_saves_and_the_run_resumes_on_one_device(tmp_path, capsys):
    with two_processes(tmp_path / "run", signal.SIGTERM) as processes:
        for text in outputs(processes):
            assert "SIGTERM in epoch 3. A checkpoint is saved" in text
    fit(tmp_path / "run")
    assert "Resuming after step 5 of 6" in capsys.readouterr().out
    assert_is_the_single_device_run(tmp_path / "run")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--processes 2", "Give all of"),
        ("--coordinator here --processes 2 --process-id 0", "HOST:PORT"),
        ("--coordinator 127.0.0.1:1 --processes 2 --process-id 2", "from 0 to 1"),
    ],
)
def test_an_incomplete_place_is_refused(capsys, flags, cause):
    assert cause in refusal(capsys, "train", *flags.split())


def _as_one_of_two(folder, port, index, blow):
    from dre_jax.training import loop

    hosts.join(f"127.0.0.1:{port}", 2, index)
    loop._SYNC_SECONDS, clock = 0, Timetable.clock

    def clock_or_blow(own, step, count=1):
        if index == 1 and step == 4 and blow:
            while not Path(folder, "checkpoints", "4").exists():  # It is saved in the background.
                time.sleep(0.05)
            os.kill(os.getpid(), blow)
        return clock(own, step, count)

    Timetable.clock = clock_or_blow
    fit(folder)


if __name__ == "__main__":
    if jax.config.jax_num_cpu_devices == 4:
        Path(sys.argv[1]).write_bytes(pickle.dumps([train_for(mesh) for mesh in MESHES]))
    else:
        _as_one_of_two(sys.argv[1], *map(int, sys.argv[2:]))
