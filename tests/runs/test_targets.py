"""Several labels and ordered grades, from the table to every output."""

import csv
import json
import shutil

import flax.linen as nn
import jax
import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax
from sklearn import metrics

import dre_jax
from dre_jax import UserError
from dre_jax.apps.predict import predict
from dre_jax.config.fields import read_config
from dre_jax.data.loading import load_dataset
from dre_jax.inference.onnx.ensemble_graph import to_onnx
from dre_jax.main import main
from dre_jax.training.step import ordinal_loss
from tests.helpers import picture, splits_of, write_image

DEFAULTS = {"train.epochs": 6, "augment.pad": 0, "method.members": 2, "method.density": 1.0}
DEFAULTS |= {"data.ordered": "size", "data.val_size": 300, "data.test_size": 300}
COLUMNS = ("rust", "spot", "size_0", "size_1", "size_2", "size_3")
pytestmark = pytest.mark.slow


class Small(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        return nn.Dense(8)(nn.relu(nn.Dense(48)(images.reshape(len(images), -1))))


def draw(count, seed=0):
    """Each target lights its own row. A fifth of the spots is not known."""
    random = np.random.default_rng(seed)
    truth = np.c_[random.random((count, 2)) < [0.4, 0.1], random.integers(4, size=count)]
    rows = np.pad(truth * [40, 50, 25], ((0, 0), (0, 1)))[..., None, None]
    images = np.uint8(random.normal(80, 18, (count, 4, 4, 1)) + rows)
    spot = np.where(random.random(count) < 0.2, np.nan, truth[:, 1])
    return {"x_train": images, "y_train": {"rust": truth[:, 0], "spot": spot, "size": truth[:, 2]}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("targets")
    return folder, dre_jax.fit(
        DEFAULTS | {"eval.catch": "spot=0.8"}, folder, data=draw(2400), module=Small()
    )


def test_each_targets_metrics_are_scikit_learns(run):
    folder, model = run
    precisions = []
    for at, results in enumerate(model.results["targets"]):
        stored, test = np.load(folder / f"targets/{at}/predictions.npz"), results["test"]
        labels = stored["labels"]
        probs = model.target(results["name"]).calibrator.predict_proba(stored["logits"])
        said = probs.argmax(axis=1)
        assert test["ensemble"]["accuracy"] > 0.7
        assert (len(labels) < 270) == (results["name"] == "spot")
        if results["kind"] == "label":
            precisions.append(metrics.average_precision_score(labels, probs[:, 1]))
            assert test["classes"][1]["f1"] == pytest.approx(metrics.f1_score(labels, said))
        else:
            kappa = metrics.cohen_kappa_score(labels, said, weights="quadratic")
            found = [test["grades"][key] for key in ("kappa", "mean_absolute_error")]
            assert found == pytest.approx([kappa, metrics.mean_absolute_error(labels, said)])
    assert model.results["mean_average_precision"] == pytest.approx(np.mean(precisions))
    assert 'href="targets/2/report.html"' in (folder / "report.html").read_text(encoding="utf-8")


def test_the_file_the_table_and_onnx_agree_for_every_target(run, tmp_path):
    new, model = draw(600, seed=1), dre_jax.load(run[0], module=Small())
    images = new["x_train"]
    found, probs = model.predict(images), model.predict_proba(images)
    assert model.class_names == COLUMNS
    assert_array_equal(probs[:, 1], found["spot"].probs[:, 1])
    assert_array_equal(model.target("size").predict_proba(images), probs[:, 2:])
    assert_array_equal(model.target("size").predict(images).unknown, found["rust"].unknown)
    assert found["rust"].flagged is None
    assert found["spot"].flagged[new["y_train"]["spot"] == 1].mean() > 0.6
    sets = found["size"].sets
    assert np.all(np.abs(np.diff(sets * 1, prepend=0, append=0)).sum(axis=1) == 2)
    assert sets[range(600), new["y_train"]["size"]].mean() > 0.84

    session = onnxruntime.InferenceSession(to_onnx(model))
    exported, flagged = session.run(["probs", "spot_flagged"], {"images": images})
    assert_allclose(exported, probs, atol=1e-4)
    assert_array_equal(flagged, found["spot"].flagged)
    model.target("size").save(tmp_path / "size.safetensors")
    alone = dre_jax.load(tmp_path / "size.safetensors", module=Small())
    assert_array_equal(alone.predict_proba(images), probs[:, 2:])

    np.save(tmp_path / "in.npy", images[:9])
    for _ in range(2):  # The second replaces the first.
        predict(
            model,
            [f"{tmp_path}/in.npy"],
            tmp_path / "out.csv",
            ["probs"],
            None,
            skip_unreadable=False,
        )
    with (tmp_path / "out.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert_allclose([[float(r[f"p_{n}"]) for n in COLUMNS] for r in rows], probs[:9], atol=1e-5)
    assert [row["rust"] for row in rows] == found["rust"].label[:9].tolist()
    with pytest.raises(UserError, match=r"ensemble\.target"):
        model.with_class_shares(np.ones(6))


def test_the_other_jobs_serve_each_target(run, tmp_path):
    folder, new = shutil.copytree(run[0], tmp_path / "run"), draw(200, seed=2)
    added = dre_jax.evaluate(folder, data=new, module=Small())
    (spot,) = added["spot"]["evaluations"].values()
    assert spot["examples"] == np.isfinite(new["y_train"]["spot"]).sum()
    again = dre_jax.fit(DEFAULTS | {"eval.risk": 0.1}, folder, data=draw(2400), module=Small())
    assert again.predict(new["x_train"])["size"].unsure.any()
    assert "superseded" in again.results["targets"][1]
    explained = dre_jax.explain(folder, new["x_train"][:1], data=draw(2400), module=Small())
    assert [each.input for each in explained] == ["[0], rust", "[0], spot", "[0], size"]
    assert main(["calibrate", str(folder), f"--out={tmp_path}/again"]) == 0
    warm = DEFAULTS | {"train.start_from": folder, "train.epochs": 1}
    assert len(dre_jax.fit(warm, data=draw(3000), module=Small()).targets) == 3


def test_a_study_and_class_weights_serve_each_target(tmp_path):
    data = draw(1200)
    labels = np.nan_to_num(np.column_stack([*data["y_train"].values()]), nan=-1)
    np.savez(tmp_path / "data.npz", **data | {"y_train": labels}, target_names=[*data["y_train"]])
    config = DEFAULTS | {"data.name": str(tmp_path / "data.npz"), "eval.order": "pool"}
    config |= {"model.name": "resnet8", "model.width": 4, "method.name": "dense"}
    weights = {"plain": None, "balanced": "balanced"}
    rows = [{"name": n, "config": config | {"train.class_weights": w}} for n, w in weights.items()]
    found = {row["name"]: row for row in dre_jax.compare({"rows": rows}, tmp_path / "study")}
    half_spotted = data["x_train"][data["y_train"]["spot"] == 0]
    half_spotted[:, 1] += 25
    said_spot = {}
    for run in tmp_path.glob("study/runs/*/seed_0"):
        model = dre_jax.load(run)
        name = (
            "balanced" if dre_jax.get_config(run / "config.json").train.class_weights else "plain"
        )
        accuracies = [each["test"]["ensemble"]["accuracy"] for each in model.results["targets"]]
        assert found[name]["mean"]["accuracy"] == pytest.approx(np.mean(accuracies))
        said_spot[name] = model.predict_proba(half_spotted)[:, 1].mean()
    assert said_spot["balanced"] > said_spot["plain"] + 0.05


def test_logits_of_several_labels_are_calibrated_each(tmp_path):
    random = np.random.default_rng(0)
    truth = 2 * random.normal(size=(2, 3000, 2))
    labels, logits = random.random(truth.shape) < expit(truth), truth * [1, 3]
    arrays = {"logits": logits[0], "labels": labels[0], "val_logits": logits[1]}
    np.savez(tmp_path / "in.npz", **arrays, val_labels=labels[1], class_names=["a", "b"])
    assert main(["calibrate", f"{tmp_path}/in.npz", f"--out={tmp_path}/out"]) == 0
    targets = json.loads((tmp_path / "out/results.json").read_text())["targets"]
    temperatures = [each["test"]["ensemble"]["temperature"] for each in targets]
    assert temperatures == pytest.approx([1, 3], rel=0.1)


def test_the_ordinal_loss_is_least_at_the_truth_and_grows_with_the_miss():
    truth = np.array([[0.1, 0.2, 0.6, 0.1]], np.float32)
    gradient = jax.grad(lambda z: ordinal_loss(z, truth).sum())(np.log(truth))
    assert_allclose(gradient, 0, atol=1e-6)
    logits = 3 * np.eye(4, dtype=np.float32)
    losses = ordinal_loss(logits, np.eye(4)[[0] * 4])
    assert_allclose(losses, -np.log(softmax(logits, axis=1).cumsum(axis=1)[:, :3]).sum(1), 1e-5)
    assert np.all(np.diff(losses) > 0)


def table(folder, header, cells):
    for row in range(len(cells)):
        write_image(folder / f"{row}.png", picture(row))
    lines = [f"image,{header}", *(f"{row}.png,{each}" for row, each in enumerate(cells))]
    (folder / "labels.csv").write_text("\n".join(lines))
    return str(folder / "labels.csv")


def read(path, **fields):
    data = load_dataset(read_config({f"data.{name}": v for name, v in fields.items()}), path)[1]
    order = np.argsort(data.examples["input"])
    return [spec.name for spec in data.targets], data.train.label_columns.T[order].tolist()


@pytest.mark.parametrize(
    ("header", "cells", "fields"),
    [
        ("a,b", ["1,0", "1,1", "0,0", "0,1"], {}),
        ("a,b,note", ["yes,no,x", "TRUE,1.0,y", "0,no,z", "false,1,w"], {}),
        ("a,b", ["\uff11,0", "1,1", "\uff10,0", "0,1"], {}),
        ("b,a", ["0,1", "1,1", "0,0", "1,0"], {"label_column": "a,b"}),
        ("tags", ["a", "a b", "", "b"], {"tag_separator": "space"}),
        ("tags", ["a", "b | a", "", "b"], {}),
        ("tags", ["['a']", "\"['a', 'b']\"", "[]", "['b']"], {}),
    ],
)
def test_labels_are_read_in_any_form(tmp_path, header, cells, fields):
    expected = [[1, 0], [1, 1], [0, 0], [0, 1]]
    assert read(table(tmp_path, header, cells), **fields) == (["a", "b"], expected)


def test_cells_are_read_as_the_flag_says_and_empty_ones_are_unknown(tmp_path):
    path = table(tmp_path, "tags", ["a", "a b", "b"])
    assert read(path, tag_separator="off") == ([""], [[0], [1], [2]])
    assert read(path, tag_separator="space") == (["a", "b"], [[1, 0], [1, 1], [0, 1]])
    path = table(tmp_path, "a,size", ["1,10 big", ",2 small", "0,", ","])
    fields = {"label_column": "a,size", "ordered": "Size"}
    assert read(path, **fields) == (["a", "size"], [[1, 1], [-1, 0], [0, -1]])
    with pytest.raises(UserError, match="Start each grade with a number"):
        read(table(tmp_path, "size", ["big", "small"]), ordered="size")


def test_a_rare_label_is_in_the_test_split_and_every_fold():
    data = draw(400)
    data["y_train"]["spot"] = 1 * (np.arange(400) < 25)
    splits = splits_of({"data.out_of_fold": True}, data, members=5)
    assert 2 <= splits.test.targets[:, 1].sum() <= 10
    assert np.bincount(splits.folds, splits.train.targets[:, 1]).all()


def test_an_audit_finds_one_targets_wrong_labels_and_they_can_be_corrected(tmp_path):
    data = draw(1200)
    truth, rust = data["y_train"]["rust"].copy(), data["y_train"]["rust"]
    rust[:20] = 1 - rust[:20]
    fields = {"train.epochs": 8, "augment.pad": 0, "model.name": "resnet8", "model.width": 8}
    rows = dre_jax.audit(data, tmp_path, config=fields).rows
    doubted = {row.input for row in rows if "rust" in row.label and row.issue == "suspect_label"}
    assert len(doubted & {f"x_train[{at}]" for at in range(20)}) >= 10
    other = ("not rust", "rust")[truth[0]]
    (tmp_path / "fix.csv").write_text(f"input,action,other,label\nx_train[0],relabel,{other},")
    fixed = load_dataset(read_config({"data.corrections": tmp_path / "fix.csv"}), data)[1].train
    assert fixed.targets[fixed.examples["input"] == "x_train[0]", 0] == truth[0]
