"""What released versions wrote must keep opening. Add to tests/stored; never rewrite it."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import dre_jax
from dre_jax.config.schema import DataConfig
from dre_jax.data.dataset import Split
from dre_jax.data.listing.layout import list_images
from dre_jax.models.pretrained import hub
from dre_jax.runs.manifest import Manifest
from dre_jax.training import checkpoints
from tests import published
from tests.helpers import STORED, scene, write_image

RUN = STORED / "run_v1"


def test_a_version_1_model_gives_its_stored_predictions():
    mistakes = np.load(RUN / "mistakes.npz")
    logits = np.load(RUN / "predictions.npz")["logits"][:, mistakes["rows"]]
    ensemble = dre_jax.load(RUN / "model.safetensors")
    assert_allclose(ensemble.member_logits(mistakes["images"]), logits, atol=1e-4)
    found = ensemble.predict(mistakes["images"], coverage=0.5)
    assert_allclose(found.confidence, mistakes["confidence"], atol=1e-4)
    assert found.sets.shape == found.probs.shape


def test_a_version_1_run_is_evaluated_and_resumed(tmp_path):
    run, stored = shutil.copytree(RUN, tmp_path / "run"), dre_jax.load(RUN).results["test"]
    again = dre_jax.evaluate(run)["evaluations"]["test"]
    assert_allclose(again["ensemble"]["nll"], stored["ensemble"]["nll"], rtol=1e-6)
    for name in ("results.json", "model.safetensors", "predictions.npz"):
        (run / name).unlink()
    assert checkpoints.read(run / "checkpoints")["step"] == 16
    resumed = dre_jax.fit(run / "config.json", run).results["test"]
    assert_allclose(resumed["ensemble"]["nll"], stored["ensemble"]["nll"], rtol=1e-3)


def test_a_version_1_calibrator():
    calibrator = dre_jax.calibration.load_calibrator(STORED / "calibrator_v1.json")
    expected = json.loads((RUN / "results.json").read_text())["methods"][calibrator.recipe.name]
    stored = np.load(RUN / "predictions.npz")
    probs = calibrator.predict_proba(stored["logits"])
    assert_allclose(dre_jax.metrics.brier(probs, stored["labels"]), expected["brier"], rtol=1e-5)


def test_a_version_1_run_that_stopped_in_mid_epoch_ends_as_it_would_have(tmp_path, capsys):
    run = shutil.copytree(STORED / "half_run_v1", tmp_path / "run")
    sizes = {"data.train_size": 128, "data.val_size": 40, "data.test_size": 40, "model.width": 2}
    rest = {"train.epochs": 3, "train.batch_size": 32, "method.members": 2, "method.density": 1.0}
    dre_jax.fit(sizes | rest, run)
    assert "Resuming after step 6 of 12" in capsys.readouterr().out
    expected = np.load(STORED / "half_run_v1_outcome.npz")["logits"]
    assert_allclose(np.load(run / "predictions.npz")["logits"], expected, atol=1e-3)
    assert len((run / "metrics.jsonl").read_text().splitlines()) == 3


@pytest.mark.slow
def test_a_version_1_run_is_calibrated_anew_and_started_from(tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    config = dre_jax.get_config(run / "config.json")
    config.eval.calibrator = "ets"
    assert dre_jax.fit(config, run).calibrator.recipe.calibrator == "ets"
    config.train.start_from, config.train.epochs = str(run), 1
    dre_jax.fit(config, tmp_path / "next")
    assert len(np.load(tmp_path / "next/learnt.npz")["inherited"]) == 256


def test_a_version_2_run_that_stopped_ends_as_it_would_have(tmp_path, capsys):
    run = shutil.copytree(STORED / "half_run_v2", tmp_path / "run")
    assert len(np.load(run / "learnt.npz")["own"]) == 128
    dre_jax.fit(run / "config.json", run)
    assert "Resuming after step 4 of 12" in capsys.readouterr().out
    expected = np.load(STORED / "half_run_v2_outcome.npz")["logits"]
    assert_allclose(np.load(run / "predictions.npz")["logits"], expected, atol=1e-3)


def test_a_version_2_model_of_a_pretrained_network_gives_its_stored_predictions():
    stored = np.load(STORED / "model_v2_outcome.npz")
    found = dre_jax.load(STORED / "model_v2.safetensors").predict_proba(stored["images"])
    assert_allclose(found, stored["probs"], atol=1e-4)


def test_a_version_2_detector_and_calibrator_give_their_stored_answers():
    stored = np.load(STORED / "detector_v2_outcome.npz")
    ensemble = dre_jax.load(STORED / "detector_v2.safetensors")
    found = ensemble.predict(stored["images"])
    assert_allclose(found.unknown_score, stored["scores"], atol=1e-3)
    assert_allclose(found.probs, stored["probs"], atol=1e-4)
    assert dre_jax.calibration.load_calibrator(STORED / "calibrator_v2.json") == ensemble.calibrator


def test_a_version_3_model_with_mirrored_views_gives_its_stored_predictions():
    stored = np.load(STORED / "model_v3_outcome.npz")
    ensemble = dre_jax.load(STORED / "model_v3.safetensors")
    for images in (stored["images"], stored["images"][:, :, ::-1]):
        assert_allclose(ensemble.member_logits(images), stored["logits"], atol=1e-5)


def test_a_version_3_model_of_class_tokens_gives_its_stored_predictions():
    stored = np.load(STORED / "class_token_v3_outcome.npz")
    found = dre_jax.load(STORED / "class_token_v3.safetensors").predict(stored["images"])
    assert_allclose(found.probs, stored["probs"], atol=1e-3)
    assert_allclose(found.unknown_score, stored["scores"], atol=1e-2)


@pytest.mark.slow
def test_a_stopped_run_of_class_tokens_goes_on_with_wider_heads(tmp_path, capsys):
    run = shutil.copytree(STORED / "half_class_token_v3", tmp_path / "run")
    stored = np.load(STORED / "half_class_token_v3_outcome.npz")
    network = hub.locate(str(published.transformer(tmp_path / "network", blocks=4)))
    content = json.loads((run / "config.json").read_text())
    content["config"]["model"] |= {"pretrained": network.name, "revision": network.revision}
    (run / "config.json").write_text(json.dumps(content))
    data = stored["images"], stored["labels"]
    stopped = dre_jax.finish(run, data=data)
    assert_allclose(stopped.member_logits(data[0][:8]), stored["stopped"], atol=2e-3)
    resumed = dre_jax.fit(run / "config.json", run, data=data)
    assert "Resuming after step 3 of 9" in capsys.readouterr().out
    # The heads' new rows learn too, which may tip a score that is near 0.
    assert_allclose(resumed.member_logits(data[0][:8]), stored["logits"], atol=0.3)


def test_version_1_members_sets_and_intervals():
    members = dre_jax.load_members(STORED / "members_v1.safetensors", {"w": np.zeros((2, 2))})
    assert members.params["w"].tolist() == [[[0, 2], [3, 0]], [[1, 0], [0, 4]]]
    sets = dre_jax.calibration.load_conformal(STORED / "conformal_v1.json")
    assert sets.predict_sets([[9, 0, 0], [9, 9, 0]]).tolist() == [
        [True, False, False],
        [True, True, False],
    ]
    intervals = dre_jax.calibration.load_intervals(STORED / "intervals_v1.json")
    assert_allclose(intervals.predict_intervals([[9], [11]]), [[7], [13]])


def test_a_version_3_calibrator_floors_logits_at_its_depth():
    calibrator = dre_jax.calibration.load_calibrator(STORED / "calibrator_v3.json")
    assert_allclose(calibrator.predict_proba([[0, -1e6]]), [softmax([0, -2])])


def test_a_version_2_record_knows_copies_of_its_images():
    split = Split.of(np.array([scene(0, 32) | 1, scene(5, 32)]), [0, 0])
    assert Manifest.read(STORED / "learnt_v2.npz").has_seen(split).tolist() == [True, False]


def test_a_run_with_several_targets_and_a_rule(tmp_path):
    run, stored = (
        shutil.copytree(STORED / "targets_run", tmp_path / "run"),
        np.load(STORED / "targets_run_outcome.npz"),
    )
    ensemble = dre_jax.load(run)
    assert_allclose(ensemble.predict_proba(stored["images"]), stored["probs"], atol=1e-4)
    assert ensemble.predict(stored["images"])["rust"].flagged.tolist() == stored["flagged"].tolist()
    (again,) = dre_jax.evaluate(run)["size"]["evaluations"].values()
    assert again["grades"] == ensemble.results["targets"][1]["test"]["grades"]


def test_a_version_1_table_of_decisions(tmp_path):
    shutil.copy(STORED / "labelled_v1.csv", tmp_path / "labelled.csv")
    for number in range(6):
        write_image(tmp_path / f"{number}.png", scene(number, 8))
    found = list_images(tmp_path, DataConfig()).examples
    assert [each.label for each in found] == ["cat", "+ve", "cat", "cat"]
    assert [each.is_picked for each in found] == [False, True, False, True]


def test_a_stopped_run_with_folds_groups_and_targets_ends_as_it_would_have(tmp_path, capsys):
    run = shutil.copytree(STORED / "half_run_v3", tmp_path / "run")
    data, stored = (dict(np.load(STORED / f"half_run_v3_{n}.npz")) for n in ("data", "outcome"))
    ensemble = dre_jax.fit(run / "config.json", run, data=data)
    assert "Resuming after step 4 of 12" in capsys.readouterr().out
    assert_allclose(ensemble.member_logits(data["x_train"][:8]), stored["logits"], atol=1e-3)


def test_a_stopped_run_with_a_manifest_ends_as_its_version_4_model(tmp_path, capsys):
    run = shutil.copytree(STORED / "half_run_v4", tmp_path / "run")
    data, stored = (dict(np.load(STORED / f"half_run_v4_{n}.npz")) for n in ("data", "outcome"))
    images = data["x_train"][:8]
    resumed = dre_jax.fit(run / "config.json", run, data=data)
    assert "Resuming after step" in capsys.readouterr().out
    assert_allclose(resumed.member_logits(images), stored["logits"], atol=1e-3)
    model = dre_jax.load(STORED / "model_v4.safetensors")
    assert_allclose(
        model.predict(images, groups=data["subject"][:8]).probs, stored["subjects"], atol=1e-4
    )
    assert_allclose(model.drift(data["x_train"][:40]).p_value, stored["p_value"], atol=1e-3)


def test_version_2_decisions_follow_their_pictures(tmp_path):
    shutil.copy(STORED / "labelled_v2.csv", tmp_path / "labelled.csv")
    for number in range(4):
        write_image(tmp_path / f"renamed_{number}.bmp", scene(number, 8))
    assert [each.label for each in list_images(tmp_path, DataConfig()).examples] == ["cat", "+ve"]
