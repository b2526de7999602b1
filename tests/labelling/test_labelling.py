"""The labelling page: what it asks, what it keeps, whom it answers, and its jobs in a browser."""

import csv
import re

import numpy as np
import pytest
from fastapi.testclient import TestClient
from numpy.testing import assert_allclose

import dre_jax
from dre_jax import UserError
from dre_jax.apps.labelling.learner import Learner, normalised
from dre_jax.apps.labelling.server import make_app
from dre_jax.apps.labelling.session import Answer, Session
from dre_jax.apps.labelling.table import Conflict, Decisions
from dre_jax.apps.labelling.tasks import Tasks
from dre_jax.config.fields import read_config, values_of
from dre_jax.config.schema import DataConfig
from dre_jax.data.loading import load_dataset
from tests import published
from tests.helpers import picture, splits_of, write_image

TRUTH = np.arange(150) % 3
FEATURES = 3 * np.eye(16)[TRUTH] + np.random.default_rng(0).normal(0, 0.6, (150, 16))


@pytest.fixture
def photos(tmp_path):
    for row in range(len(TRUTH)):
        write_image(tmp_path / f"photos/{row:03}.png", picture(row))
    return tmp_path / "photos"


def opened(source):
    session = Session(Decisions(source, DataConfig()), 16)
    session.add_features(np.argsort(session.paths), FEATURES)
    return session


def truth(session, at):
    return "abc"[TRUTH[int(session.paths[at][-7:-4])]]


def decide(session, at, action, labels=(), version=None):
    version = session.decisions.of(session.paths[at])["step"] if version is None else version
    return session.decide([Answer(id=at, action=action, labels=labels, version=version)])


def answer(session, count):
    asked = []
    for _ in range(count):
        asked.append(at := session.state()["queue"][0]["id"])
        decide(session, at, "label", [truth(session, at)])
    return asked


def rows_of(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_labelled_photos_answer_is_that_of_a_model_without_it():
    points, marks = normalised(FEATURES).astype(np.float32), np.eye(3, dtype=np.float32)[TRUTH]
    whole = Learner.fit(points, np.arange(60), marks[:60], False).probs
    for row in (0, 7):
        others = np.delete(np.arange(60), row)
        assert_allclose(
            whole[row], Learner.fit(points, others, marks[others], False).probs[row], atol=0.02
        )


def test_only_photos_drawn_at_random_test_and_calibrate(photos):
    session = opened(photos)
    assert len({truth(session, at) for at in answer(session, 3)}) == 3
    assert len(set(answer(session, 57))) == 57
    sure = session.sure_guesses()
    assert sure
    assert all(each["guess"] == [truth(session, each["id"])] for each in sure)
    session.decide([Answer(id=e["id"], action="accept", labels=e["guess"]) for e in sure])
    state, rows = opened(photos).state(), rows_of(photos / "labelled.csv")
    drawn = {row["image"] for row in rows if row["drawn"] == "random"}
    assert state["quality"]["photos"] == len(drawn) >= 12
    assert drawn <= {
        session.decisions.name(session.paths[at]) for at in session.order[: len(drawn) + 3]
    }
    assert sum(row["decided"] == "accepted" for row in rows) == len(sure)

    config = read_config({"data.out_of_fold": True})
    splits = splits_of(values_of(config), photos, members=5)
    assert len(splits.train) + len(splits.test) == 60 + len(sure)
    judged = np.r_[splits.calibration_split.examples, splits.test.examples]["input"]
    assert {path[-7:] for path in judged} == drawn


def test_decisions_survive_two_tabs_and_a_spreadsheet(photos):
    first, second = opened(photos), opened(photos)
    at = first.state()["queue"][0]["id"]
    number = decide(first, at, "label", ["=cat"])
    with pytest.raises(Conflict, match="another place"):
        decide(second, at, "label", ["dog"], version="")
    first.undo(number)
    assert first.state()["queue"][0]["id"] == at
    second.state()
    decide(second, at, "label", ["=cat"])
    with pytest.raises(Conflict):
        first.undo(number + 5)
    with pytest.raises(UserError, match="cannot be a class"):
        decide(first, at + 1, "label", ["a|b"])

    table = photos / "labelled.csv"
    assert rows_of(table)[0]["label"] == "'=cat"
    header, row = table.read_text().replace(",", ";").splitlines()
    table.write_text(f"{header};Note\r\n{row};mine\r\n149.png;caté\r\n", encoding="utf-16")
    assert [each["name"] for each in first.state()["classes"]] == ["=cat", "caté"]
    decide(first, first.state()["queue"][0]["id"], "skip")
    assert [row["Note"] for row in rows_of(table)] == ["mine", "", ""]
    decide(first, first.state()["queue"][0]["id"], "label", ["=cat", "caté"])
    assert [s.name for s in load_dataset(read_config(None), table)[1].targets] == ["=cat", "caté"]


def test_a_table_with_some_labels_is_left_as_it_is(photos):
    lines = [f"photos/{row:03}.png,{'abc'[TRUTH[row]] * (row < 9)}" for row in range(150)]
    (source := photos.parent / "mine.csv").write_text(text := "\n".join(["file,class", *lines]))
    session = opened(source)
    answer(session, 2)
    assert source.read_text() == text
    assert [r["decided"] for r in rows_of(session.decisions.path)] == ["chosen"] * 2
    assert len(splits_of(None, source).examples) == 11


def test_the_server_answers_only_its_own_page_with_the_datas_images(photos):
    app = make_app(opened(photos), Tasks(photos, {}, photos / "runs"), "secret", [])
    client = TestClient(app, base_url="http://127.0.0.1:1")

    def status(path, **headers):
        return client.get(path, headers=headers).status_code

    assert [status(f"/{p}?token=secret") for p in ("", "state", "photo/3/small")] == [200] * 3
    assert [status(path) for path in ("/", "/state?token=wrong", "/photo/3/small")] == [401] * 3
    assert status("/state?token=secret", origin="http://elsewhere.test") == 403
    assert status("/state?token=secret", host="elsewhere.test") == 403
    for path in (
        "photo/150/small",
        "photo/-1/small",
        "photo/..%2Flabelled.csv/small",
        "run/report.html",
    ):
        assert 400 <= status(f"/{path}?token=secret") < 500


@pytest.fixture
def tinted(tmp_path):
    for row, (image, label) in enumerate(zip(*published.tinted(60, 64), strict=True)):
        write_image(tmp_path / f"photos/{row}{'abc'[label]}{row}.png", image)
    network = published.transformer(tmp_path / "network", width=32)
    return tmp_path / "photos", {
        "model.pretrained": str(network),
        "train.epochs": 1,
        "method.members": 2,
    }


@pytest.mark.slow
def test_label_next_gives_varied_photos_that_have_no_label(tinted):
    photos, fields = tinted
    (photos / "broken.png").write_bytes(b"no")
    first = dre_jax.label_next(photos, count=6, config=fields)
    labels = {path: re.search(r"\d([abc])\d+\.png", path)[1] for path in first}
    assert set(labels.values()) == set("abc")
    rest = dre_jax.label_next(photos, labels, 100, fields)
    assert len(set(rest + first)) == len(rest + first) == 60
