"""A user's backbone, method and loss, wherever ours go; and Python's own kinds of data."""

import json
import pickle
import runpy
from pathlib import Path

import grain
import numpy as np
import pandas
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import GridSearchCV, cross_val_score

import dre_jax
from dre_jax.config import own_code
from dre_jax.data.loading import materialised
from dre_jax.errors import UserError
from dre_jax.main import main
from dre_jax.runs.folder import RunFolder
from tests.helpers import TINY, refusal, splits_of, write_image

CODE = """
import pathlib
import flax.linen as nn
import jax
import optax
from dre_jax import MEMBER_AXIS, methods

pathlib.Path("was_run").touch()

class Net(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, images, train):
        return nn.Dense(self.classes)(nn.relu(nn.Dense(32)(images.reshape(len(images), -1))))

def squared(logits, targets):
    return ((jax.nn.softmax(logits) - targets) ** 2).sum(axis=1)

def diverse(setup):
    def objective(batch, member, context):
        probs = jax.nn.softmax(batch.aux["logits"])
        spread = ((probs - jax.lax.pmean(probs, MEMBER_AXIS)) ** 2).sum(axis=1).mean()
        return batch.losses.mean() - setup.option("push", 0.1) * spread, {"spread": spread}

    method = methods.edge_popup(setup)
    return method._replace(rule=method.rule._replace(objective=objective), couples_members=True)
"""
OWN = {
    "model.name": "mine.py:Net",
    "method.name": "mine.py:diverse",
    "train.loss": "mine.py:squared",
}
CONFIG = {name: value for name, value in TINY.items() if name != "model.width"} | OWN
IMAGES = np.uint8(
    np.random.default_rng(0).integers(100, size=(90, 4, 4, 1))
    + 150 * (np.arange(90) % 2)[:, None, None, None]
)
NAMES = np.array(["dark", "light"])[np.arange(90) % 2]
QUICK = {
    "model.name": "mine.py:Net",
    "train.epochs": 20,
    "method.members": 2,
    "method.density": 1.0,
}


@pytest.fixture(autouse=True)
def _mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(CODE)


def forget():
    Path("was_run").unlink()
    own_code._imported.clear()


def test_a_run_records_its_code_and_never_runs_it_unasked(capsys):
    epochs = []
    ensemble = dre_jax.fit(CONFIG, "run", callback=epochs.append)
    assert ensemble.results["test"]["ensemble"]["accuracy"] > 0.5
    figures = {"spread", "mask_overlap", "mask_change", "disagreement"}
    assert all(0 < epochs[0]["members"][0][name] < 1 for name in figures)
    assert RunFolder(Path("run")).read_config().train.loss == f"{Path.cwd()}/mine.py:squared"

    forget()
    np.save("x.npy", np.zeros((1, 8, 8), np.uint8))
    for command in ("predict run x.npy", "evaluate run", "export run --onnx=m.onnx"):
        assert "--module FILE.py:Net" in refusal(capsys, *command.split())
    assert "unless you name it" in refusal(
        capsys, "--config.train.start_from=run", "--workdir=next"
    )
    assert not Path("was_run").exists()
    assert main(["predict", "run", "x.npy", "--module=mine.py:Net"]) == 0

    again = dre_jax.fit("run/config.json")
    assert again.results["test"]["ensemble"] == ensemble.results["test"]["ensemble"]


def test_a_config_of_code_that_was_given_in_python_names_what_it_lacks():
    code = runpy.run_path("mine.py")
    config = {name: CONFIG[name] for name in CONFIG.keys() - OWN} | {"train.epochs": 1}
    dre_jax.fit(config, "run", module=code["Net"](10), loss=code["squared"])
    with pytest.raises(UserError, match="Pass module= again"):
        dre_jax.fit("run/config.json", "new")
    with pytest.raises(UserError, match="Pass loss= again"):
        dre_jax.fit("run/config.json", "new", module=code["Net"](10))


@pytest.mark.slow
def test_a_stopped_run_of_ones_own_method_is_finished(capsys):
    with pytest.raises(ZeroDivisionError):
        dre_jax.fit(
            CONFIG | {"train.checkpoint_every": 1}, "run", callback=lambda r: 1 / (2 - r["epoch"])
        )
    forget()
    assert "unless you name it" in refusal(capsys, "finish", "run")
    assert main(["finish", "run", "--module=mine.py:diverse,mine.py:Net"]) == 0


@pytest.mark.slow
def test_a_study_takes_it_and_notices_when_it_changes():
    study = {"rows": [{"name": "mine", "config": CONFIG}], "seeds": [0], "corrupted": 50}
    (row,) = dre_jax.compare(study, "out")
    (results,) = Path("out").glob("runs/*/*/results.json")
    assert (
        row["mean"]["accuracy"] == json.loads(results.read_text())["test"]["ensemble"]["accuracy"]
    )
    Path("mine.py").write_text(CODE.replace('"push", 0.1', '"push", 0.2'))
    with pytest.raises(UserError, match="its method differs"):
        dre_jax.compare(study, "out")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mine.py:Nett", "Did you mean 'Net'"),
        ("gone.py:Net", "gone.py"),
        ("no.such:Net", "No module"),
    ],
)
def test_a_wrong_name_is_refused(name, cause):
    with pytest.raises(UserError, match=cause):
        dre_jax.fit({"model.name": name})


@pytest.mark.slow
def test_scikit_learn_takes_the_classifier():
    assert cross_val_score(dre_jax.Classifier(QUICK), IMAGES, NAMES, cv=2).min() > 0.9
    grid = {"config": [QUICK | {"train.learning_rate": 1e-9}, QUICK]}
    search = GridSearchCV(dre_jax.Classifier(), grid, cv=2, scoring="neg_log_loss").fit(
        IMAGES, NAMES
    )
    assert search.best_index_ == 1
    assert_array_equal(search.predict(IMAGES[:4]), NAMES[:4])


def test_frames_and_grain_give_the_run_that_arrays_give():
    paths = [str(write_image(Path(f"img/{at}.png"), image)) for at, image in enumerate(IMAGES)]
    frame = pandas.DataFrame({"file": paths, "label": NAMES})
    records = grain.MapDataset.source([*zip(IMAGES, NAMES, strict=True)]).shuffle(0)
    forms = (frame, records, records.map(lambda pair: {"image": pair[0], "label": pair[1]}))
    prints = {splits_of(None, materialised(each)).fingerprint for each in ((IMAGES, NAMES), *forms)}
    assert len(prints) == 1
    with pytest.raises(UserError, match="never ends"):
        dre_jax.fit(data=records.repeat())

    ensemble = dre_jax.fit(QUICK, data=frame)
    table = ensemble.predict(frame).to_frame()
    assert table.columns[:3].tolist() == ["input", "label", "confidence"]
    assert_array_equal(table[["p_dark", "p_light"]], ensemble.predict_proba(IMAGES))
    assert dre_jax.evaluate(ensemble)["evaluations"]["test"] == ensemble.results["test"]
    (entry,) = dre_jax.evaluate(ensemble, data=frame)["evaluations"].values()
    assert entry["ensemble"]["accuracy"] == np.mean(table["label"] == NAMES)


def test_an_ensemble_that_has_predicted_can_be_pickled(finished_run):
    images = np.zeros((2, 8, 8, 1), np.uint8)
    expected = finished_run[1].predict_proba(images)
    assert_array_equal(pickle.loads(pickle.dumps(finished_run[1])).predict_proba(images), expected)
