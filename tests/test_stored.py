"""What released versions wrote must keep opening. Add to tests/stored; never rewrite it."""

import json
import shutil

import numpy as np
from numpy.testing import assert_allclose

import dre_jax
from dre_jax.training import checkpoints
from tests.helpers import STORED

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
    assert checkpoints.restore(run / "checkpoints")[0] == 16
    resumed = dre_jax.fit(run / "config.json", run).results["test"]
    assert_allclose(resumed["ensemble"]["nll"], stored["ensemble"]["nll"], rtol=1e-3)


def test_a_version_1_calibrator():
    calibrator = dre_jax.calibration.load_calibrator(STORED / "calibrator_v1.json")
    expected = json.loads((RUN / "results.json").read_text())["methods"][calibrator.recipe.name]
    stored = np.load(RUN / "predictions.npz")
    probs = calibrator.predict_proba(stored["logits"])
    assert_allclose(dre_jax.metrics.brier(probs, stored["labels"]), expected["brier"], rtol=1e-5)
