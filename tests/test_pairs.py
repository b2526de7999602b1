"""Every pair of features, on data whose truth is known. Add each new feature here."""

import functools
import io
import itertools
import time

import flax.linen as nn
import numpy as np
import onnxruntime
import pandas
import pytest
from fastapi.testclient import TestClient
from numpy.testing import assert_allclose
from PIL import Image

import dre_jax
from dre_jax import UserError
from dre_jax.apps.serving.service import make_app
from dre_jax.inference.onnx.ensemble_graph import to_onnx

SHARES, FRAMES = (0.9, 0.06, 0.04), 3
BASE = {"train.epochs": 4, "train.batch_size": 32, "train.epoch_steps": 12, "augment.pad": 0}
BASE |= {"method.members": 2, "method.density": 1.0, "data.test_size": 60}
OF_TRAINING = {
    "folds": {"data.out_of_fold": True},
    "groups": {"data.group_by": "subject"},
    "slices": {"data.slice_by": "site"},
    "robust": {"method.robust_over": "slices", "data.slice_by": "site"},
    "wrong_labels": {"data.label_noise": 0.2},
    "catch": {"eval.catch": "1=0.9"},
    "grades": {"data.ordered": "level"},
    "budget": {"train.minutes": 1},
    "warm_start": {},
    "targets": {},
    "labelling": {},
}
AFTER_TRAINING = ("distillation", "class_shares", "export", "service")


class Small(nn.Module):
    logits: int

    @nn.compact
    def __call__(self, images, train):
        return nn.Dense(self.logits)(nn.relu(nn.Dense(32)(images.reshape(len(images), -1))))


def draw(count, seed, shares=None):
    """A class lights its own row of a noisy image. The best rule is right 99% of the time."""
    random = np.random.default_rng(seed)
    labels = random.choice(3, count, p=shares)
    pixels = random.normal(100, 20, (count, 4, 4, 1)) + 36 * np.eye(4)[labels][..., None, None]
    return np.uint8(pixels.clip(0, 255)), labels


def data(count):
    images, labels = (part[:count] for part in draw(2400, seed=0))
    # A subject's frames are drawn alike, and have one label.
    subjects = 3 * (np.cumsum(np.eye(3)[labels], axis=0)[range(count), labels] // FRAMES) + labels
    return {"x_train": images, "y_train": labels, "subject": subjects, "site": np.arange(count) % 2}


def png(image):
    Image.fromarray(image[..., 0]).save(content := io.BytesIO(), "png")
    return content.getvalue()


def partly_labelled(folder, arrays):
    """A table whose last quarter got its labels in the page, which picked them."""
    rows = pandas.DataFrame({name: arrays[name] for name in ("subject", "site")})
    rows = rows.assign(image=[f"{at}.png" for at in rows.index], level=arrays["y_train"])
    for name, image in zip(rows.image, arrays["x_train"], strict=True):
        (folder / name).write_bytes(png(image))
    decided = rows[1800:].assign(label=rows.level, decided="chosen", drawn="picked")
    columns = ["image", "label", "decided", "drawn"]
    decided[columns].to_csv(folder / "table.labelled.csv", index=False)
    rows.assign(level=rows.level.where(rows.index < 1800)).to_csv(folder / "table.csv", index=False)
    return folder / "table.csv"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    table = functools.cache(lambda: partly_labelled(tmp_path_factory.mktemp("table"), data(2400)))

    def of(features, count=2400):
        arrays = data(count)
        if "targets" in features:
            labels = arrays["y_train"]
            return arrays | {"y_train": {"level": labels, "first": labels == 0}}
        return table() if "labelling" in features else arrays

    return of


@pytest.fixture(scope="module")
def run_with(tmp_path_factory, source):
    @functools.cache
    def run(features, count=2400):
        fields = functools.reduce(dict.__or__, map(OF_TRAINING.get, features), BASE)
        fields = fields | ({} if "folds" in features else {"data.val_size": 480})
        if "warm_start" in features:
            fields |= {"train.start_from": run(("targets",) * ("targets" in features), 1200)[0]}
        if {"targets", "catch"} <= {*features}:
            fields |= {"eval.catch": "level_1=0.9"}
        if "labelling" in features:
            fields |= {"data.label_column": "level"}
        folder = tmp_path_factory.mktemp("run")
        return folder, dre_jax.fit(fields, folder, data=source(features, count), module=Small)

    return run


def case(pair):
    is_slow = pair[1] != "export" or bool({"distillation", "warm_start", "labelling"} & set(pair))
    return pytest.param(pair, id="+".join(pair), marks=[pytest.mark.slow] * is_slow)


PAIRS = [*itertools.combinations([*OF_TRAINING, *AFTER_TRAINING], 2)]
PAIRS.remove(("targets", "labelling"))  # The page takes only targets of yes and no.
PAIRS.remove(("wrong_labels", "targets"))  # Wrong labels can be planted in one target only.


@pytest.mark.parametrize("pair", [*map(case, PAIRS)])
def test_a_pair_of_features(run_with, source, pair):
    folder, model = run_with(tuple(name for name in pair if name in OF_TRAINING))
    if "distillation" in pair:
        model = dre_jax.distill(
            folder, config={"method.density": 0.5}, data=source(pair), module=Small
        )
    results, (images, labels) = model.results, draw(2000, seed=1)
    if "targets" in pair:
        assert np.mean(model.target("first").predict_proba(images).argmax(1) == (labels == 0)) > 0.9
        model, results = model.target("level"), results["targets"][0]

    found = model.predict(images, coverage=0.8)
    is_right = found.likeliest == labels.astype(str)
    assert is_right.mean() > 0.93
    # Confidence describes the labels as given, of which a fifth may be wrong.
    agreeing = 0.1 + 0.7 * is_right.mean() if "wrong_labels" in pair else is_right.mean()
    assert found.probs.max(axis=1).mean() == pytest.approx(agreeing, abs=0.06)
    assert found.sets[range(len(labels)), labels].mean() > 0.84
    assert 0.01 < found.unknown.mean() < 0.1
    assert is_right[~found.unsure].mean() > is_right.mean()

    if "catch" in pair and "wrong_labels" not in pair:
        assert 0.85 < found.flagged[labels == 1].mean() < 0.96
        assert found.flagged[labels != 1].mean() < 0.15

    assert model.conformal.ordered == ("grades" in pair)
    # A student holds out a split, also where folds are asked for.
    assert results["out_of_fold"] == ("folds" in pair and "distillation" not in pair)
    counted = model.decision.thresholds.of_all.examples / results["val_examples"]
    assert counted == pytest.approx(1 / FRAMES if "groups" in pair else 1, abs=0.03)
    assert len(results["test"]["slices"]) == 2 * bool({"slices", "robust"} & {*pair})
    assert results["overlap"]["examples"] == 0
    if "warm_start" in pair:
        with np.load(folder / "learnt.npz") as learnt:
            assert not np.isin(learnt.get("calibrated", []), learnt["inherited"]).any()
    if "labelling" in pair:
        examples = pandas.read_csv(folder / "examples.csv")
        is_picked = examples.input.str.extract(r"(\d+)\.png")[0].astype(int) >= 1800
        assert set(examples.split[is_picked]) == {"train"}

    if "class_shares" in pair:
        images, labels = draw(1000, seed=2, shares=SHARES)
        assert [*model.estimate_class_shares(images).values()] == pytest.approx(SHARES, abs=0.04)
        model = model.with_class_shares(SHARES)
        said = model.predict_proba(images).argmax(axis=1)
        assert np.bincount(said) == pytest.approx(np.bincount(labels), rel=0.35)
        with pytest.raises(UserError, match="class shares of training"):
            model.predict(images, risk=0.1)
    if "export" in pair:
        session = onnxruntime.InferenceSession(to_onnx(model))
        probs, _, score, *flagged = session.run(None, {"images": images})
        assert len(flagged) == ("catch" in pair)
        assert all(np.mean(each != model.predict(images).flagged) < 0.002 for each in flagged)
        assert_allclose(probs, model.predict_proba(images), atol=1e-4)
        assert_allclose(score, model.predict(images).unknown_score, atol=1e-3)
    if "service" in pair:
        with TestClient(make_app(model, "pair"), base_url="http://127.0.0.1:1") as client:
            while client.get("/health").status_code == 503:
                time.sleep(0.05)
            answers = [client.post("/predict", content=png(each)).json() for each in images[:10]]
        found = model.predict(images[:10])
        assert [each["decision"] for each in answers] == found.decision.tolist()
        assert_allclose([each["confidence"] for each in answers], found.confidence, atol=1e-5)
