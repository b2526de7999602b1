import json
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.metrics import accuracy_score, log_loss

import dre_jax
from dre_jax import UserError, xla
from dre_jax.data.dataset import Dataset, Split
from dre_jax.runs import narration
from dre_jax.runs.folder import RunFolder
from dre_jax.training import checkpoints
from dre_jax.training import dispatch as hardware
from tests.helpers import TINY, Perceptron, assert_trees_equal, flags, noise, plan, refusal


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_the_digits_preset_reaches_97_percent_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert dre_jax.fit("digits").results["test"]["ensemble"]["accuracy"] >= 0.97
    assert list(tmp_path.iterdir()) == []
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("epoch 8/8", "It is right on", "Weakest class"))
    assert "\x1b" not in shown


def test_the_run_folder(finished_run):
    folder, ensemble = finished_run
    config = strict_json((folder / "config.json").read_text())
    assert config["config"]["method"]["lams"] == ["inf", 10, 500]
    assert "jax" in config["versions"]
    epochs = [strict_json(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [(e["epoch"], len(e["members"])) for e in epochs] == [(1, 3), (2, 3), (3, 3), (4, 3)]

    results = strict_json((folder / "results.json").read_text())
    stored = np.load(folder / "predictions.npz")
    assert results == ensemble.results
    assert (stored["logits"].shape, stored["val_logits"].shape) == ((3, 100, 10), (3, 64, 10))
    temperature = ensemble.calibrator.temperature
    probs = softmax(np.float64(stored["logits"]).mean(axis=0) / temperature, axis=-1)
    figures = results["test"]["ensemble"]
    assert figures["accuracy"] == accuracy_score(stored["labels"], probs.argmax(axis=-1))
    assert figures["nll"] == pytest.approx(log_loss(stored["labels"], probs), rel=1e-4)
    own = (stored["logits"].argmax(axis=-1) == stored["labels"]).mean(axis=1)
    assert [member["accuracy"] for member in results["test"]["members"]] == own.tolist()

    # 100 test images are no multiple of any batch size, and each must be counted once.
    test = plan(TINY).trainer.data.test
    for source in (folder, folder / "model.safetensors"):
        assert_allclose(dre_jax.load(source).predict_proba(test.images()), probs, atol=1e-5)


def test_a_finished_run_is_left_as_it_is(finished_run, capsys):
    folder, ensemble = finished_run
    before = snapshot(folder)
    again = dre_jax.fit(TINY | {"train.member_chunk": 2, "data.dir": "elsewhere"}, folder)
    assert again.results == ensemble.results
    assert snapshot(folder) == before
    assert "finished" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"train.epochs": 5}, "train.epochs was 4 and is now 5"),
        ({"seed": 1}, "seed was 0 and is now 1"),
    ],
)
def test_another_config_is_refused(finished_run, capsys, change, cause):
    assert cause in refusal(capsys, "--workdir", finished_run[0], *flags(TINY | change))


def test_a_live_run_and_foreign_files_are_refused(tmp_path, capsys):
    with RunFolder(tmp_path).locked():
        assert "Another run is live" in refusal(capsys, "--workdir", tmp_path, *flags(TINY))
    (tmp_path / "model.safetensors").write_text("someone else's")
    assert "already holds" in refusal(capsys, "--workdir", tmp_path, *flags(TINY))
    assert "Cannot write" in refusal(capsys, "--workdir", tmp_path / ".lock" / "a", *flags(TINY))


@pytest.mark.skipif(xla.device_name() != "cpu", reason="only the CPU is deterministic")
@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(finished_run, tmp_path, monkeypatch, capsys):
    # It is killed after epoch 3 is logged and before that epoch is saved, holding its lock.
    code = f"""
import os, signal
from dre_jax.main import main
from dre_jax.training import checkpoints
save = checkpoints.save
def save_or_die(folder, state):
    if state.step == 48:
        os.kill(os.getpid(), signal.SIGKILL)
    save(folder, state)
checkpoints.save = save_or_die
main({["--workdir", "runs/a", "--config.train.checkpoint_every=1", *flags(TINY)]!r})
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == -signal.SIGKILL
    monkeypatch.chdir(tmp_path)
    ours, whole = RunFolder(tmp_path / "runs/a"), RunFolder(finished_run[0])
    with ours.metrics.open("a") as file:
        file.write('{"epoch": 4, "memb')
    with pytest.raises(UserError, match="Run its command again"):
        dre_jax.load("runs/a")
    dre_jax.fit(TINY, "runs/a")

    assert "Resuming after step 32 of 64" in capsys.readouterr().out
    assert_trees_equal(*(checkpoints.read(each.checkpoints) for each in (ours, whole)))
    assert ours.read_results()["test"] == whole.read_results()["test"]
    assert [e["members"] for e in ours.read_epochs()] == [e["members"] for e in whole.read_epochs()]


def test_a_field_that_a_stored_config_lacks_takes_its_default(finished_run, tmp_path):
    folder = shutil.copytree(finished_run[0], tmp_path / "run")
    stored = json.loads((folder / "config.json").read_text())
    del stored["config"]["train"]["label_smoothing"]
    (folder / "config.json").write_text(json.dumps(stored))
    assert dre_jax.fit(TINY, folder).results == finished_run[1].results


@pytest.mark.slow
def test_a_users_module_with_all_training_options(tmp_path):
    options = {
        "augment": {"mixup": 0.2, "cutout": 2, "color_jitter": 0.2},
        "train": {"nesterov": True, "schedule": "one_cycle", "label_smoothing": 0.1, "epochs": 8},
        "train.tensorboard": True,
        "method.density": 1.0,
    }
    module = Perceptron(10, hidden=128)
    ensemble = dre_jax.fit(options, tmp_path, module=module)
    assert ensemble.results["test"]["ensemble"]["accuracy"] > 0.9
    events = b"".join(path.read_bytes() for path in (tmp_path / "tensorboard").iterdir())
    assert events.count(b"val_accuracy/member_2") == 8

    images = noise(5, side=8).test.images()
    loaded = dre_jax.load(tmp_path, module=module)
    assert_allclose(loaded.predict_proba(images), ensemble.predict_proba(images), atol=1e-6)
    with pytest.raises(UserError, match=r"--module FILE\.py:Perceptron"):
        dre_jax.load(tmp_path)
    with pytest.raises(UserError, match="not the one"):
        dre_jax.load(tmp_path, module=Perceptron(10))
    with pytest.raises(UserError, match="its Flax module differs"):
        dre_jax.fit(options, tmp_path, module=Perceptron(10))


@pytest.mark.parametrize("name", ["dense", "edge_popup"])
@pytest.mark.usefixtures("optimised")
@pytest.mark.slow
def test_single_networks_learn_digits(name):
    settings = {"method.name": name, "model.width": 16, "train.epochs": 4, "data.val_size": 0}
    test = dre_jax.fit(settings | {"data.train_size": 1408, "method.density": 0.5}).results["test"]
    assert test["ensemble"]["accuracy"] >= 0.9
    assert (test["disagreement"], test["conformal"]) == (None, None)


@pytest.mark.skipif(xla.device_name() != "cpu", reason="the advice is for CPUs")
def test_advice_before_a_long_run(capsys, monkeypatch):
    images = np.broadcast_to(np.uint8(0), (50_000, 32, 32, 3))
    split = Split.of(images, np.arange(50_000) % 10)
    data = Dataset(tuple("0123456789"), split, None, split.take(slice(10)))
    monkeypatch.setattr(hardware, "has_unused_nvidia_gpu", lambda: False)
    monkeypatch.setattr("dre_jax.cpu.has_numba", lambda: False)
    narration.announce(plan("cifar10", data))
    shown = capsys.readouterr().out
    assert re.search(r"will take roughly [\d.]+ days.*suit this machine are cifar10_fast", shown)
    assert "pip install numba" in shown
    narration.announce(plan("digits"))
    assert "Warning" not in capsys.readouterr().out


@pytest.mark.skipif(xla.device_name() != "cpu", reason="JAX sees the GPU")
def test_advice_when_jax_misses_the_gpu(capsys, monkeypatch, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla T4'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    narration.announce(plan("digits"))
    assert "JAX does not see it" in capsys.readouterr().out
