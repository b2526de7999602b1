"""What an audit sets to be dropped, and its corrections over several rounds."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dre_jax
from dre_jax.apps import audit
from dre_jax.config.fields import read_config
from dre_jax.data.loading import load_dataset
from dre_jax.main import main
from tests.helpers import STORED, scene, write_image


@pytest.fixture
def photos(tmp_path, monkeypatch):
    # No model judges the labels here.
    monkeypatch.setattr(audit, "_judged", lambda *_: [(None, np.arange(0))])
    root = tmp_path / "photos"
    for seed in range(8):
        write_image(
            root / ("test" if seed > 3 else "train") / "ab"[seed % 2] / f"{seed % 4}.png",
            scene(seed),
        )
    for name, shade in (("dark", 3), ("white", 250)):
        write_image(root / "test/a" / f"{name}.png", shade + scene(9) // 128)
    return root


def found(photos, out=None, **fields):
    config = {"model.pretrained": None} | {f"data.{name}": value for name, value in fields.items()}
    return {
        (Path(r.input).stem, r.issue, r.action)
        for r in dre_jax.audit(photos, out, config=config).rows
    }


def edited(path, **by_name):
    rows = list(csv.DictReader(path.read_text().splitlines()))
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(row | by_name.get(Path(row["input"]).stem, {}) for row in rows)
    return path


def labels(source, *corrections):
    data = load_dataset(read_config({"data.corrections": corrections}), source)[1]
    names = ("/".join(Path(name).parts[-3:]) for name in data.examples["input"])
    return {name: data.class_names[label] for name, label in zip(names, data.labels, strict=True)}


def test_only_the_lesser_copy_of_one_label_or_the_same_pixels_is_set_to_drop(photos):
    Image.fromarray(scene(0)).resize((48, 48)).save(photos / "test/a/small.jpg", quality=90)
    write_image(photos / "test/b/other_label.jpg", scene(2), quality=95)
    stained = scene(1).copy()
    stained[30:33, 30:33] //= 2
    write_image(photos / "train/a/stained.png", stained)
    assert found(photos) == {
        ("small", "near_duplicate", "drop"),
        ("2", "conflicting_labels", ""),
        ("other_label", "conflicting_labels", ""),
        ("dark", "blank", ""),
        ("white", "blank", ""),
    }


def test_a_correction_follows_its_picture_and_never_lands_on_a_namesake(photos, tmp_path):
    shutil.copy(photos / "test/a/dark.png", photos / "test/a/0.png")
    found(photos, tmp_path / "audit")
    table = edited(tmp_path / "audit/audit.csv", **{"0": {"action": "", "label": "b"}})
    assert labels(photos, table)["test/a/0.png"] == "b"
    with pytest.raises(dre_jax.UserError, match="is for other data"):
        labels(photos / "train", table)
    shutil.copy(photos / "test/a/dark.png", photos / "train/a/renamed.png")
    after = labels(photos / "train", table)
    assert (after["train/a/0.png"], after["train/a/renamed.png"]) == ("a", "b")


def test_decisions_add_up_and_none_is_asked_for_twice(photos, tmp_path):
    found(photos, tmp_path / "first")
    first = edited(tmp_path / "first/audit.csv", dark={"action": "drop"}, white={"action": "keep"})
    alone = shutil.copy(first, tmp_path / "alone.csv")
    edited(alone, dark={"action": ""}, white={"action": "", "label": "b"})
    both = labels(photos, first, alone)
    assert ("test/a/dark.png" in both, both["test/a/white.png"]) == (False, "b")

    write_image(photos / "train/b/grey.png", np.full((64, 64, 3), 99, np.uint8))
    command = ["audit", f"--data={photos}", f"--out={tmp_path}/second", "--config=auto"]
    assert main([*command, f"--corrections={first}"]) == 0
    assert found(photos, corrections=first) == {("grey", "blank", "")}
    second = edited(tmp_path / "second/audit.csv", grey={"action": "drop"})
    assert {Path(name).stem for name in labels(photos, second)} == {*"0123", "white"}


def test_the_page_shows_every_finding(photos, tmp_path):
    for shade in range(110):
        write_image(photos / f"train/b/even{shade}.png", np.full((64, 64, 3), shade + 9, np.uint8))
    assert len(found(photos, tmp_path)) == 112
    assert (tmp_path / "audit.html").read_text(encoding="utf-8").count("<figure") == 112


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_audit_still_corrects(tmp_path, version):
    for name in ("a/0", "a/1", "b/2", "b/3"):
        (path := tmp_path / f"train/{name}.pgm").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"P5 1 1 255 " + name[-1].encode())
    after = labels(tmp_path / "train", STORED / f"audit_v{version}.csv")
    assert after == {"train/a/0.pgm": "a", "train/a/1.pgm": "b", "train/b/2.pgm": "b"}
