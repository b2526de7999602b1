"""Data is known by its content, and a model by what it computes."""

import collections
import csv
import json
import shutil
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dre_jax
from dre_jax import UserError
from dre_jax.data.decoding.survey import ReadOptions
from dre_jax.data.loading import read_dataset
from dre_jax.runs.planning.plan import make_plan
from dre_jax.runs.planning.resolve import requested_config
from dre_jax.training.trainer import OwnCode
from tests.helpers import STORED, Perceptron, picture, scene, write_image

CONFIG = {"method.name": "sne", "method.members": 2, "train.epochs": 1, "data.stretch": True}
IMAGES, LABELS = picture(0, (60, 4, 6, 1)).astype(np.uint16) + 3000, np.arange(60) % 2


class Small(nn.Module):
    act: object = nn.relu

    @nn.compact
    def __call__(self, images, train):
        return nn.Dense(2)(self.act(nn.Dense(16)(images.reshape(len(images), -1))))


def write(folder, rows):
    for row in rows:
        write_image(folder / str(LABELS[row]) / f"{row}.png", IMAGES[row])
    return folder


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("held_out")
    dre_jax.fit(CONFIG, folder / "run", data=write(folder / "photos", range(40)), module=Small())
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished / "run", tmp_path / "run")


def evaluated(run, data):
    (entry,) = dre_jax.evaluate(run, data=data, module=Small())["evaluations"].values()
    return entry


def test_the_runs_own_data_in_any_place_or_form_gives_its_test_split(run, tmp_path):
    expected = dre_jax.load(run, module=Small()).results["test"]
    for data in (write(tmp_path / "moved", range(40)), (IMAGES[:40], LABELS[:40])):
        found = evaluated(run, data)
        assert found["examples"] == expected["examples"] == 8
        assert_allclose(found["ensemble"]["nll"], expected["ensemble"]["nll"], rtol=1e-5)


def test_images_that_the_run_saw_are_counted_and_left_out_and_no_entry_is_lost(run):
    mixed = evaluated(run, (IMAGES, LABELS))
    assert (mixed["examples"], mixed["left_out"]) == (28, 32)
    for _ in range(2):
        evaluated(run, (IMAGES[40:], LABELS[40:]))
    kept = json.loads((run / "results.json").read_text())["evaluations"]
    assert {name: entry["examples"] for name, entry in kept.items()} == {
        "(arrays)": 20,
        "(arrays), earlier 1": 28,
    }


def test_a_run_of_the_first_release_knows_its_images_too(tmp_path):
    run = shutil.copytree(STORED / "run_v1", tmp_path / "run")
    digits = read_dataset("digits", ReadOptions()).train
    found = dre_jax.evaluate(run, data=(digits.images(), digits.labels))["evaluations"]["(arrays)"]
    seen = 256 + dre_jax.load(run).results["val_examples"]
    assert (found["left_out"], found["examples"]) == (seen, 1797 - seen)


def test_the_model_keeps_how_its_images_were_read(finished):
    ensemble = dre_jax.load(finished / "run/model.safetensors", module=Small())
    assert ensemble.network.preprocess.form[2:4] == ((3000, 3255), True)
    expected = ensemble.predict_proba((IMAGES[:1] - 3000).astype(np.uint8))
    for form in (IMAGES[:1], finished / "photos/0/0.png"):
        assert_array_equal(ensemble.predict_proba(form), expected)


def test_a_module_with_another_activation_is_refused(finished, run):
    with pytest.raises(UserError, match="gives other outputs"):
        dre_jax.load(run, module=Small(nn.gelu))
    with pytest.raises(UserError, match="gives other outputs"):
        dre_jax.fit(CONFIG, run, data=finished / "photos", module=Small(nn.gelu))


@pytest.mark.parametrize("lost", ["model.safetensors", "predictions.npz"])
def test_a_damaged_file_is_rebuilt_and_evaluations_stay(finished, run, lost):
    evaluated(run, (IMAGES[40:], LABELS[40:]))
    (run / lost).write_bytes((run / lost).read_bytes()[:200])
    (run / f".{lost}.0123abcd.partial").touch()
    rebuilt = dre_jax.fit(CONFIG, run, data=finished / "photos", module=Small())
    expected = dre_jax.load(finished / "run", module=Small()).predict_proba(IMAGES)
    assert_array_equal(dre_jax.load(run, module=Small()).predict_proba(IMAGES), expected)
    assert list(rebuilt.results["evaluations"]) == ["(arrays)"]
    assert not list(run.glob("*.partial"))
    assert np.load(run / "predictions.npz")["logits"].shape == (2, 8, 2)


def test_without_model_and_checkpoint_the_run_is_not_trained_over(finished, run):
    (run / "model.safetensors").unlink()
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match="checkpoint that could rebuild it is gone"):
        dre_jax.fit(CONFIG, run, data=finished / "photos", module=Small())


def test_a_run_that_took_no_step_gives_way_and_the_model_precedes_the_report(
    finished, tmp_path, monkeypatch
):
    def fail(*_):
        raise ZeroDivisionError

    monkeypatch.setattr("dre_jax.runs.outputs.cost", fail)
    with monkeypatch.context() as patch:
        patch.setattr("dre_jax.runs.stages.train", fail)
        with pytest.raises(ZeroDivisionError):
            dre_jax.fit(CONFIG | {"seed": 1}, tmp_path, data=finished / "photos", module=Small())
    with pytest.raises(ZeroDivisionError):
        dre_jax.fit(CONFIG, tmp_path, data=finished / "photos", module=Small())
    assert len(dre_jax.load(tmp_path, module=Small()).members) == 2


def test_64_bits_change_nothing(finished):
    expected = dre_jax.load(finished / "run", module=Small()).predict_proba(IMAGES)
    with jax.enable_x64(True):
        ensemble = dre_jax.fit(CONFIG, data=finished / "photos", module=Small())
        assert_allclose(ensemble.predict_proba(IMAGES), expected, atol=1e-6)


@pytest.mark.parametrize("field", ["model.width", "method.members"])
def test_what_cannot_fit_is_refused_before_the_folder_is_made(tmp_path, field):
    with pytest.raises(UserError, match=field):
        dre_jax.fit({field: 100_000}, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("last", [nn.softmax, nn.log_softmax, nn.relu])
def test_a_module_that_ends_in_a_softmax_is_warned_of_before_training(last, capsys):
    class Ending(nn.Module):
        @nn.compact
        def __call__(self, images, train):
            return last(Small()(images, train))

    data = (np.uint8(IMAGES), LABELS)
    make_plan(requested_config(CONFIG, data=data), data, OwnCode(Ending()))
    assert ("ends in a softmax" in capsys.readouterr().err) == (last is nn.softmax)


@pytest.mark.slow
def test_photos_that_were_saved_again_count_as_seen_and_an_untested_class_is_named(
    tmp_path, capsys
):
    for row in range(40):
        name = f"c/only_{row}" if row < 4 else f"{'ab'[row % 2]}/p{row}_{row}"
        write_image(tmp_path / "old" / f"{name}.png", scene(row, 48))
        write_image(
            tmp_path / "new" / f"{name}.jpg", scene(row + 100 * (row >= 30), 48), quality=80
        )
    config = CONFIG | {"data.group_pattern": r"(\w+)_\d", "data.val_size": 0, "data.test_size": 4}
    module = Perceptron(3)
    dre_jax.fit(config, tmp_path / "run", data=tmp_path / "old", module=module)
    assert "\nCaution: No test example is of c, so what follows" in capsys.readouterr().out
    with (tmp_path / "run/examples.csv").open() as file:
        learnt = {
            Path(row["input"]).stem for row in csv.DictReader(file) if row["split"] == "train"
        }
    again = sum(int(name.rpartition("_")[2]) < 30 for name in learnt)
    shutil.rmtree(tmp_path / "old")

    found = dre_jax.evaluate(tmp_path / "run", data=tmp_path / "new", module=module)
    assert [entry["left_out"] for entry in found["evaluations"].values()] == [again]
    later = {"train.start_from": tmp_path / "run", "data.test_size": 1.0, "data.val_size": 0}
    plan = make_plan(
        requested_config(later, data=tmp_path / "new"), tmp_path / "new", OwnCode(module)
    )
    assert len(plan.trainer.data.test) == 40 - again


def test_slices_are_added_to_a_finished_run_and_measured_apart(finished, run, tmp_path):
    table = tmp_path / "t.csv"
    lines = (
        f"{finished}/photos/{row % 2}/{row}.png,{row % 2},{'ab'[row < 10]}" for row in range(40)
    )
    table.write_text("\n".join(["image,kind,site", *lines]))
    for data, field in (
        (table, {"data.slice_by": "site"}),
        (finished / "photos", {"data.slice_pattern": r"/(\d?)\d\."}),
    ):
        slices = dre_jax.fit(CONFIG | field, run, data=data, module=Small()).results["test"][
            "slices"
        ]
        hits = collections.defaultdict(list)
        for row in csv.DictReader((run / "examples.csv").read_text().splitlines()):
            number = int(Path(row["input"]).stem)
            name = "ab"[number < 10] if data == table else str(number // 10 or "(empty)")
            hits[name] += [row["label"] == row["prediction"]] * (row["split"] == "test")
        expected = {name: (len(own), np.mean(own)) for name, own in hits.items() if own}
        assert {each["name"]: (each["examples"], each["accuracy"]) for each in slices} == expected
        assert slices[0]["accuracy"] == min(accuracy for _, accuracy in expected.values())
    with pytest.raises(UserError, match="slice_by needs a CSV"):
        dre_jax.fit(CONFIG | {"data.slice_by": "site"}, data=finished / "photos", module=Small())
