"""A flawed folder: its audit, a run on it, the corrections, and explanations."""

import csv
import os
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from sklearn.datasets import load_digits

import dre_jax
from benchmarks.features import audited_labels
from dre_jax import Ensemble, UserError, as_module
from dre_jax.config.fields import read_config
from dre_jax.data.loading import load_dataset
from dre_jax.main import main
from tests import published
from tests.helpers import Perceptron, plots, refusal, scene, write_image

RED, BLUE = "=red <b>", "blue & co"
MODULE = Perceptron(2)


def tinted(seed, channel):
    return np.uint8(0.6 * scene(seed) + 100 * np.eye(3)[channel])


def table(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for seed in range(100):
        split, name = "train" if seed < 70 else "test", (RED, BLUE)[seed % 2]
        write_image(root / split / name / f"{seed}.png", tinted(seed, 2 * (seed % 2)))
    write_image(root / "train" / RED / "copy.png", tinted(70, 0))
    write_image(root / "train" / BLUE / "twice.png", tinted(0, 0))
    write_image(root / "train" / RED / "wrong.png", tinted(200, 2))
    Image.fromarray(tinted(72, 0)).resize((40, 40)).save(
        root / "train" / RED / "small.jpg", quality=90
    )
    for name, channel in ((RED, 2), (BLUE, 0)):
        write_image(root / "test" / name / "<i>odd.png", tinted(300 + channel, channel))
    return root


@pytest.fixture(scope="module")
def audited(photos, tmp_path_factory):
    out, before = tmp_path_factory.mktemp("audit"), sorted(photos.rglob("*"))
    weights = published.transformer(tmp_path_factory.mktemp("weights"))
    command = ["audit", "--config", "photos", "--data", str(photos), "--out", str(out)]
    assert (
        main([*command, f"--config.model.pretrained={weights}", "--config.data.image_size=64"]) == 0
    )
    assert sorted(photos.rglob("*")) == before
    return out


@pytest.fixture(scope="module")
@plots(are_drawn=True)
def run(photos, tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("run"), {"train.epochs": 8, "augment.pad": 0}
    return folder, dre_jax.fit(settings, folder, data=photos, module=MODULE)


def test_the_audit_names_each_flaw(photos, audited, capsys):
    rows = table(audited / "audit.csv")
    assert list(rows[0])[:4] == ["input", "label", "issue", "other"]
    found = {(os.path.basename(r["input"]), r["issue"], os.path.basename(r["other"])) for r in rows}  # noqa: PTH119
    assert {each for each in found if each[1] not in ("suspect_label", "outlier")} == {
        ("0.png", "conflicting_labels", "twice.png"),
        ("twice.png", "conflicting_labels", "0.png"),
        ("copy.png", "duplicate", "70.png"),
        ("small.jpg", "near_duplicate", "72.png"),
    }
    assert {("wrong.png", "suspect_label", BLUE), ("twice.png", "suspect_label", f"'{RED}")} < found
    page = (audited / "audit.html").read_text(encoding="utf-8")
    assert ("<b>" in page, "<i>" in page, "&lt;i&gt;odd.png" in page) == (False, False, True)
    doubted = [row for row in rows if row["issue"] == "suspect_label"]
    # Of two classes, the other is the right one whenever the label is wrong.
    assert [row["other_probability"] for row in doubted] == [row["score"] for row in doubted]
    assert "may have edited" in refusal(capsys, "audit", "--data", photos, "--out", audited)


def test_its_csv_corrects_data_that_has_moved(photos, audited, tmp_path, capsys):
    moved, rows = shutil.copytree(photos, tmp_path / "moved"), table(audited / "audit.csv")

    def corrected(action):
        with (tmp_path / "edited.csv").open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter=";")
            writer.writeheader()
            writer.writerows(
                r | {"action": action} if "wrong.png" in r["input"] else r for r in rows
            )
        data = load_dataset(read_config({"data.corrections": tmp_path / "edited.csv"}), moved)[1]
        names = [name.rpartition(os.sep)[2] for name in data.train.examples["input"]]
        return {name: data.class_names[n] for name, n in zip(names, data.train.labels, strict=True)}

    labels = corrected("Relabel")
    assert (len(labels), labels["wrong.png"], labels["2.png"]) == (70, BLUE, RED)
    assert not {"0.png", "twice.png", "copy.png", "small.jpg"} & labels.keys()
    # The line of a replaced image must not reach its namesake.
    write_image(moved / "train" / RED / "wrong.png", tinted(201, 0))
    assert corrected("drop")["wrong.png"] == RED
    assert "1 line of" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"line \d+: Unknown action"):
        corrected("delete")


def test_changed_labels_are_doubted():
    features, truth = load_digits(return_X_y=True)
    rows, random = np.arange(len(truth)), np.random.default_rng(0)
    given = np.where(rows % 5 == 0, (truth + random.integers(1, 10, len(truth))) % 10, truth)
    features[1] = random.integers(17, size=64)
    found = audited_labels(features, given, random.permutation(rows) % 5)[1]
    hits = [each.row % 5 == 0 for each in found if each.issue == "suspect_label"]
    assert min(np.mean(hits), sum(hits) / 360) > 0.8
    doubted = [each for each in found if each.issue == "suspect_label"]
    are_right = [each.likelier == truth[each.row] for each in doubted]
    assert np.mean([e.likelier_chance for e in doubted]) == pytest.approx(
        np.mean(are_right), abs=0.05
    )
    assert max((each.score, each.row) for each in found if each.issue == "outlier")[1] == 1


@pytest.mark.slow
def test_small_images_are_audited_from_scratch():
    images, labels = np.uint8(15 * load_digits().images[:303]), load_digits().target[:303] % 2
    images[301], labels[302] = images[0], 2
    config = {"model.name": "mnist_net", "model.width": 2, "train.epochs": 1, "augment.pad": 0}
    found = dre_jax.audit((images, labels), config=config)
    assert {row.input for row in found.rows if row.action} == {"x_train[0]", "x_train[301]"}
    assert found.rare_classes == [("2", 1)]


def test_a_run_gives_the_overlap_and_every_example(photos, run):
    folder, ensemble = run
    rows = table(folder / "examples.csv")
    assert list(rows[0])[:3] == ["input", "split", "label"]
    assert sorted(row["input"] for row in rows) == sorted(map(str, photos.glob("*/*/*")))
    found = ensemble.predict([row["input"] for row in rows])
    assert [row["prediction"].lstrip("'") for row in rows] == found.label.tolist()
    assert_allclose([float(row["confidence"]) for row in rows], found.confidence, atol=1e-4)

    learnt = {row["input"].rpartition(os.sep)[2] for row in rows if row["split"] == "train"}
    leaked = tuple(
        f"/{n}.png" for n, copy in ((70, "copy.png"), (72, "small.jpg")) if copy in learnt
    )
    fresh = [row for row in rows if row["split"] == "test" and not row["input"].endswith(leaked)]
    overlap = ensemble.results["overlap"]
    assert overlap["examples"] == len(leaked) > 0
    assert overlap["without"]["accuracy"] == np.mean([r["label"] == r["prediction"] for r in fresh])
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert f"On the others it is right on {overlap['without']['accuracy']:.1%}" in page
    assert "commonest class would score 50%" in page


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
@pytest.mark.slow
def test_the_report_on_a_phone(run):
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, asked = browser.new_page(viewport={"width": 375, "height": 700}, offline=True), []
        page.on("request", lambda request: asked.append(request.url))
        page.goto((run[0] / "report.html").as_uri())
        titles = [text.splitlines()[0] for text in page.locator("h2").all_inner_texts()]
        assert titles[:3] == ["Classes", "Confusions", "When to answer"]
        assert titles[-1] == "Members and methods"
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert [url for url in asked if not url.startswith("data:")] == [page.url]

        shown = page.locator("section:has(select) figure:visible")
        assert shown.first.bounding_box()["width"] > 150
        everything = shown.count()
        page.select_option("select", label=f"{RED} (1)")
        captions = shown.all_inner_texts()
        assert 0 < len(captions) < everything
        assert all(f"labelled {RED}" in caption for caption in captions)
        assert any(f"test/{RED}/<i>odd.png" in caption for caption in captions)


def test_explain_marks_the_only_pixels_that_a_model_reads():
    weights = np.zeros((2, 24, 24, 2), np.float32)
    weights[0, 2:6, 16:20, 1] = weights[1, 3:7, 16:20, 1] = 0.3
    module = as_module(lambda w, x: x.reshape(len(x), -1) @ w.reshape(-1, 2), weights[0])
    ensemble = Ensemble.from_members(module, weights, class_names="ab", image_shape=(24, 24, 1))
    image = np.zeros((1, 24, 24, 1), np.uint8)
    image[0, 2:7, 16:20] = image[0, 16:20, 2:6] = 255
    (found,) = dre_jax.explain(ensemble, image)
    row, column = np.unravel_index(found.regions.evidence.argmax(), (24, 24))
    assert (found.label, row < 8, column > 14) == ("b", True, True)
    assert found.regions.evidence[16:20, 2:6].max() == 0
    assert found.regions.without_marked == pytest.approx(0.5)
    assert found.regions.without_random > 0.7


def test_explain_finds_a_training_photo_itself(photos, run, tmp_path):
    own = next(row["input"] for row in table(run[0] / "examples.csv") if row["split"] == "train")
    (found,) = dre_jax.explain(run[0], own, tmp_path, module=MODULE)
    assert own.endswith(found.neighbours[0].input)
    assert found.neighbours[0].likeness == pytest.approx(1, abs=1e-3)
    assert (tmp_path / "explain.html").read_text(encoding="utf-8").count("<figure") == 6
    with pytest.raises(UserError, match="1 to 50 images"):
        dre_jax.explain(run[1], photos)


def test_explain_without_the_run(finished_run, tmp_path, capsys):
    image = write_image(tmp_path / "a.png", np.uint8(15 * load_digits().images[0]))
    model = finished_run[0] / "model.safetensors"
    assert main(["explain", str(model), str(image), "--out", str(tmp_path)]) == 0
    assert "a.png\nThe answer is" in capsys.readouterr().out
    assert "similar" not in (tmp_path / "explain.html").read_text(encoding="utf-8")
