"""A table is read as the task that it means, or refused with the flag for each."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from PIL import Image

import dre_jax
from dre_jax.config.fields import read_config
from dre_jax.config.schema import DataConfig
from dre_jax.data.decoding.formats import read_header
from dre_jax.data.decoding.images import ImageForm, read_image
from dre_jax.data.listing.csv_table import read_rows
from dre_jax.data.listing.layout import list_images
from dre_jax.data.loading import load_dataset
from dre_jax.errors import UserError
from dre_jax.main import main
from dre_jax.runs.run_data import read_labelled
from tests.helpers import picture, write_image

NO, YES = "no", "yes"


@pytest.fixture
def read(tmp_path):
    def read(header, cells, name="t.csv", **fields):
        """Each row's labels by target, in the order of the rows."""
        lines = [f"{at}.png,{row}" for at, row in enumerate(cells)]
        for at in range(len(cells)):
            write_image(tmp_path / f"{at}.png", picture(at))
        (tmp_path / name).write_text("\n".join([f"image,{header}", *lines]))
        data = load_dataset(read_config({"data": fields}), tmp_path / name)[1]
        order = np.argsort([int(Path(each).stem) for each in data.examples["input"]])
        return {
            target.name: [(*target.class_names, None)[label] for label in labels[order]]
            for target, labels in zip(data.targets, data.label_columns, strict=True)
        }

    return read


@pytest.mark.parametrize(
    "cells",
    [
        ["deep dent", "light rust", "deep dent|light rust", ""],
        ["deep dent", "light rust", "deep dent; light rust", ""],
        ["['deep dent']", "['light rust']", "['deep dent' 'light rust']", "[]"],
        ["{'deep dent'}", "{'light rust'}", "\"{'deep dent', 'light rust'}\"", "set()"],
        ["\"('deep dent',)\"", "\"('light rust',)\"", "\"('deep dent', 'light rust')\"", "()"],
    ],
)
def test_tags_as_tools_write_them(read, cells):
    assert read("tags", cells) == {
        "deep dent": [YES, NO, YES, NO],
        "light rust": [NO, YES, YES, NO],
    }


@pytest.mark.parametrize(
    ("header", "cells", "cause"),
    [
        ("label", ['"1,0,1"', '"0,1,0"', '"0,0,1"'], "yes or no for several labels.*separator=off"),
        ("label", ["[1 0 1]", "[0 1 0]"], "yes or no for several labels"),
        ("label", ["a", "b", "a|b"], r"tag_separator='\|'.*tag_separator=off"),
        ("label", ["1", "0", "-1"], "a label that is unknown"),
        ("miner,rust,level", ["1,0,2", "0,1,3", "1,1,0"], "label_column=level.*=miner,rust,level"),
        ("a,b", ["1,0", "0,1", "1,1", "0,0", "1,0", "0,y"], "line 7: b is yes or no.*'y'"),
        ("a,b", ["1,", ",1", "1,1"] * 3, "An empty cell is unknown, so write 0 for no"),
        ("a,b", ["1,-1", "-1,1", "1,1"], "-1 may be no or unknown"),
        ("lesion,sex", ["nevus,f", "melanoma,m"], "cannot tell which column holds the label"),
        ("a,a,b", ["1,0,0", "0,1,1", "1,1,1"], "the same header"),
    ],
)
def test_what_could_mean_two_tasks_is_refused(read, header, cells, cause):
    with pytest.raises(UserError, match=cause):
        read(header, cells)


def test_a_missing_value_is_unknown_and_what_was_read_is_said(read, capsys):
    found = read("a,b,patient", ["1,0,p", "0,-1,p", "1,1,q", ",1,q", "0.0,0.0,r", "1,1,r"])
    assert found == {"a": [YES, NO, YES, None, NO, YES], "b": [NO, None, YES, YES, NO, YES]}
    shown = capsys.readouterr().out
    assert "Target b: no (2), yes (3); unknown for 1" in shown
    assert "columns not used: patient" in shown
    assert "--config.data.group_by=patient" in shown


def test_person_can_be_a_target_and_a_column_without_a_header_is_named(read, capsys):
    assert list(read("dog,,person", ["1,0,0", "0,1,1", "1,1,1", "0,0,0"])) == ["dog", "person"]
    assert "columns not used: 3" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["labelled.csv", "my_labelled.csv"])
def test_a_folders_table_may_be_named_like_the_pages_file(read, tmp_path, name):
    read("label", "abab", name)
    assert list_images(tmp_path, DataConfig()).classes() == {"a", "b"}


@pytest.mark.parametrize(
    ("header", "classes"),
    [
        ("lesion", ["nevus", "melanoma"]),
        ("label", ["[0, 10)", "[10, 20)"]),
        ("label", ["[0,10]", "(10,20]"]),
        ("label", ["-", "+", "++"]),
    ],
)
def test_classes_that_look_like_something_else(read, header, classes):
    assert read(header, [f'"{name}"' for name in classes]) == {"": classes}


def test_a_blank_in_a_one_hot_row_is_not_a_mark(read):
    assert read("a,b,c", ["1,0,0", "0,1,", "0,0,1", ",0,0"]) == {"": ["a", "b", "c"]}


def test_a_row_for_each_tag(read, tmp_path):
    read("tag", ["a", "b"])
    (tmp_path / "t.csv").write_text("image,tag\n0.png,a\n0.png,b\n1.png,b\n")
    with pytest.raises(UserError, match="If each row gives one tag"):
        list_images(tmp_path / "t.csv", DataConfig())
    found = list_images(tmp_path / "t.csv", DataConfig(tag_separator="|")).examples
    assert [sorted(each.labels) for each in found] == [["a", "b"], ["b"]]


def test_a_tag_that_only_the_test_split_has(read, capsys):
    cells = ["a,train", "b,train", "a|b,train", ",train", "c,test"]
    assert read("tags,split", cells)["c"] == [NO] * 4 + [YES]
    assert "no training images of c" in capsys.readouterr().out


def test_a_table_that_lacks_the_runs_columns_says_how_it_was_read(
    finished_run, read, tmp_path, capsys
):
    read("kind", "0101")
    capsys.readouterr()
    config = read_config({"data.label_column": "diagnosis", "data.group_by": "patient"})
    assert len(read_labelled(config, str(tmp_path / "t.csv"), finished_run[1]).labels) == 4
    assert capsys.readouterr().out.count("the labels are in t.csv, under kind") == 1


@pytest.mark.slow
def test_other_data_is_read_as_the_run_read_its_own(read, tmp_path):
    read("tags", ["unknown", "b", "unknown|b", ""] * 10)
    config = {"data.name": tmp_path / "t.csv", "train.epochs": 1, "model.width": 2}
    dre_jax.fit(config, tmp_path / "run")
    for at in range(40, 44):
        write_image(tmp_path / f"{at}.png", picture(at))

    def evaluated(text):
        (tmp_path / "new.csv").write_text(text)
        added = dre_jax.evaluate(tmp_path / "run", data=tmp_path / "new.csv")
        return {name: each["evaluations"].popitem()[1]["examples"] for name, each in added.items()}

    assert evaluated("image,tags\n40.png,b\n41.png,unknown|b\n") == {"b": 2, "unknown": 2}
    assert evaluated("image,tags\n40.png,b\n41.png,b\n42.png,\n") == {"b": 3, "unknown": 3}
    assert evaluated("image,b\n40.png,1\n41.png,0\n") == {"b": 2}
    assert (
        main(
            ["predict", str(tmp_path / "run"), str(tmp_path / "40.png"), f"--out={tmp_path}/p.csv"]
        )
        == 0
    )
    header = (tmp_path / "p.csv").read_text().splitlines()[0].split(",")
    assert len(set(header)) == len(header) == 7


def test_label_studios_addresses(tmp_path):
    path = write_image(tmp_path / "shots/shot (1).png", picture(0))
    (tmp_path / "t.csv").write_text(
        "image,choice\n/data/local-files/?d=shots/shot%20%281%29.png,a\n"
    )
    assert list_images(tmp_path / "t.csv", DataConfig()).examples[0].path == str(path)


@pytest.mark.parametrize("suffix", ["tif", "png", "avif"])
def test_a_turned_grey_picture_is_upright(tmp_path, suffix):
    pixels = np.uint8(np.add.outer(np.arange(32) * 5, np.arange(48)))
    (exif := Image.Exif())[274] = 6
    path = str(write_image(tmp_path / f"a.{suffix}", pixels, exif=exif))
    assert read_header(path)[:2] == (48, 32)
    assert_allclose(read_image(path, ImageForm((48, 32, 1)))[..., 0], np.rot90(pixels, -1), atol=6)


def test_further_frames_are_noted(tmp_path, capsys):
    for name in "ab":
        later = [Image.fromarray(picture(1))]
        write_image(
            tmp_path / name / "1.gif", picture(ord(name)), save_all=True, append_images=later
        )
    load_dataset(read_config(None), tmp_path)
    assert "Only the first is read" in capsys.readouterr().out


@given(
    st.lists(st.sampled_from(["cat", "café", "Ölfleck", "€", "ß", "é"]), min_size=2, max_size=3),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]),
)
def test_a_few_accents_are_enough_to_tell_the_encoding(tmp_path_factory, names, encoding):
    path = tmp_path_factory.mktemp("table") / "t.csv"
    path.write_text("".join(f"{name}/1.jpg,{name}\n" for name in names), encoding=encoding)
    assert [row.cells[1] for row in read_rows(path, ())] == names
