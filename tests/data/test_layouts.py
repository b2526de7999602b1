import collections
import re

import pytest

from dre_jax import UserError
from dre_jax.config.schema import DataConfig
from dre_jax.data.decoding.survey import ReadOptions
from dre_jax.data.listing.layout import list_images
from dre_jax.data.loading import read_dataset


def expanded(word):
    if not (match := re.search(r"\{(.*?)\}", word)):
        return [word]
    words = (word[: match.start()] + part + word[match.end() :] for part in match[1].split(","))
    return [name for each in words for name in expanded(each)]


def lay_out(root, files):
    """Empty files from words such as a/{1,2}.jpg, and a table's lines after a colon."""
    for word in files.split():
        word, _, text = word.partition(":")
        for name in expanded(word):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text.replace(";", "\n").replace("~", " "))
    return root


def counts(path, **fields):
    found = collections.defaultdict(collections.Counter)
    for example in list_images(path, DataConfig(**fields)).examples:
        found[example.split][example.label] += 1
    return found


PETS, ONE_EACH = {"cat": 2, "dog": 2}, {"cat": 1, "dog": 1}
ROWS = "1,cat;2,cat;3,dog;4,dog"
ONE_HOT = "filename,~cat,~dog,~eel;1.jpg,~1,~0,~0;2.jpg,~1,~0,~0;3.jpg,~0,~1,~0;4.jpg,~0,~1,~0"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            "seg_train/{cat,dog}/{1,2}.jpg seg_test/{cat,dog}/1.jpg",
            {"train": PETS, "test": ONE_EACH},
        ),
        (
            "seg_train/seg_train/{cat,dog}/{1,2}.jpg seg_test/seg_test/{cat,dog}/1.jpg "
            "seg_pred/seg_pred/{1,2}.jpg",
            {"train": PETS, "test": ONE_EACH},
        ),
        ("TrainSet/{cat,dog}/{1,2}.jpg val2017/{cat,dog}/1.jpg", {"train": PETS, "val": ONE_EACH}),
        ("{cat,dog}/train/{1,2}.jpg {cat,dog}/test/1.jpg", {"train": PETS, "test": ONE_EACH}),
        ("archive/pets/{cat,dog}/{1,2}.jpg", {"train": PETS}),
        ("archive/{train,test}/{cat,dog}/{1,2}.jpg", {"train": PETS, "test": PETS}),
        ("{cat,dog}/images/{1,2}.jpg", {"train": PETS}),
        ("{cat,dog}/{IMG_1,DSC_2}.jpg", {"train": PETS}),
        ("{bullet_train,bus}/{1,2}.jpg", {"train": {"bullet_train": 2, "bus": 2}}),
        ("train/{cat,dog}/{1,2}.jpg test/unknown/{1,2}.jpg", {"train": PETS}),
        ("train/{cat,dog}/{1,2}.jpg test/{1,2}.jpg", {"train": PETS}),
        ("train/{cat,dog}/{1,2}.jpg test/cat/1.jpg", {"train": PETS, "test": {"cat": 1}}),
        ("{cat,dog}.{0,1}.jpg", {"train": PETS}),
        ("images/{cat,dog}_{0,1}.jpg", {"train": PETS}),
        ("train/{cat,dog}.{0,1}.jpg test1/{1,2}.jpg", {"train": PETS}),
        (
            "IMAGES/{pitted_surface,patch}_{1,12}.jpg Validation_Images/patch_3.jpg",
            {"train": {"pitted_surface": 2, "patch": 2}, "val": {"patch": 1}},
        ),
        (f"{{train,test}}/{{1,2,3,4}}.jpg labels.csv:id,label;{ROWS}", {"train": PETS}),
        (
            f"{{train,test}}_images/{{1,2,3,4}}.png train.csv:id,label;{ROWS} test.csv:id;1;2 "
            f"sample_submission.csv:id,label;{ROWS}",
            {"train": PETS},
        ),
        (f"part_1/{{1,3}}.jpg part_2/{{2,4}}.jpg info.csv:id,label;{ROWS}", {"train": PETS}),
        (
            f"{{train,valid}}/{{1,2,3,4}}.jpg {{train,valid}}/_classes.csv:{ONE_HOT}",
            {"train": PETS, "val": PETS},
        ),
        (f"cat/{{1,2}}.jpg dog/{{3,4}}.jpg a.csv:id,label;{ROWS}", {"train": PETS}),
    ],
)
def test_ordinary_layouts_are_read(tmp_path, capsys, files, expected):
    assert counts(lay_out(tmp_path, files)) == expected
    assert "Layout: " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("files", "both", "readings"),
    [
        (
            "{north,south}/{cat,dog}/1.jpg",
            r"folders \(north, south\), or they are their subfolders \(cat, dog\)",
            {"folders": {"north": 2, "south": 2}, "subfolders": PETS},
        ),
        (
            "{steel,steel_train}/{cat,dog}_{1,2}.jpg",
            "folders .*, or they are in the files' names",
            {"folders": {"steel": 4, "steel_train": 4}, "file_names": {"cat": 4, "dog": 4}},
        ),
        (
            f"north/{{1,3}}.jpg south/{{2,4}}.jpg a.csv:id,label;{ROWS}",
            r"folders, or the labels are in a\.csv",
            {"folders": {"north": 2, "south": 2}},
        ),
    ],
)
def test_two_readings_are_both_named_and_a_field_settles_it(tmp_path, files, both, readings):
    with pytest.raises(UserError, match=f"two ways.*{both}"):
        counts(lay_out(tmp_path, files))
    for layout, expected in readings.items():
        assert counts(tmp_path, layout=layout) == {"train": expected}


@pytest.mark.parametrize(
    ("files", "note"),
    [
        ("a/{attic,avenue}/1.jpg b/bridge/1.jpg", "subfolders of each class are merged"),
        ("{cat,dog}/001.{bmp,png}", "4 files share a name"),
        ("{cat,dog}/1{,_mask}.png", "if some are masks"),
        ("train/{cat,dog}/1.jpg test/unknown/1.jpg", "all 'unknown', which is no label"),
        ("{cat,dog}/1.jpg a.csv:id,x,y2;1,2,3", "from a table, give it as --data"),
    ],
)
def test_what_may_surprise_is_noted(tmp_path, capsys, files, note):
    counts(lay_out(tmp_path, files))
    assert note in capsys.readouterr().out


def test_a_pattern_finds_labels_anywhere_in_the_path(tmp_path):
    lay_out(tmp_path, "{train,test}/p{1,2}-{cat,dog}-x.jpg")
    with pytest.raises(UserError, match="label_pattern"):
        counts(tmp_path)
    assert counts(tmp_path, label_pattern=r"-(\w+)-") == {"train": PETS, "test": PETS}
    with pytest.raises(UserError, match=r"finds no class.*test/p1-cat-x"):
        counts(tmp_path, label_pattern="eel")


@pytest.mark.parametrize(
    ("files", "fields"),
    [
        (f"train/00{{1,2,3,4}}.bmp a.csv:id,label;{ROWS}", {}),
        (
            "media/{a,b,c,d}.jpg a.csv:annotator,choice,id,image;1,cat,1,/data/upload/3/a.jpg;"
            "1,cat,2,/data/upload/3/0a1b2c3d-b.jpg;1,dog,3,/data/upload/3/c.jpg;"
            "1,dog,4,/data/upload/3/d.jpg",
            {},
        ),
        (
            "images/{1,2,3,4}.jpg a.csv:Nr,Art,label;1,cat,x;2,cat,x;3,dog,y;4,dog,x",
            {"image_column": "nr", "label_column": "Art"},
        ),
    ],
)
def test_a_tables_images_are_found(tmp_path, files, fields):
    found = list_images(lay_out(tmp_path, files) / "a.csv", DataConfig(**fields)).examples
    assert [each.label for each in found] == ["cat", "cat", "dog", "dog"]
    assert all((tmp_path / each.path).is_file() for each in found)


def test_missing_images_say_where_they_were_sought_and_a_field_gives_the_folder(tmp_path):
    lay_out(tmp_path, f"far/{{a,b}}/{{1,2,3,4}}.jpg near/a.csv:id,label;{ROWS}")
    with pytest.raises(UserError, match=r"not in \S+near\. .*data\.images") as refused:
        counts(tmp_path / "near/a.csv", skip_unreadable=True)
    assert "skip" not in str(refused.value).removeprefix(str(tmp_path))
    assert counts(tmp_path / "near/a.csv", images=str(tmp_path / "far/a")) == {"train": PETS}
    with pytest.raises(UserError, match=r"in each of \S+far/a, \S+far/b"):
        counts(tmp_path / "near/a.csv", images=str(tmp_path / "far"))
    with pytest.raises(UserError, match="None of the images can be read"):
        read_dataset(str(tmp_path / "far"), ReadOptions(DataConfig(skip_unreadable=True)))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (f"{{1,2,3,4}}.{{bmp,png}} a.csv:id,label;{ROWS}", r"'1' may be \S+1\.\w+, \S+1\.\w+"),
        (f"1.jpg a.csv:{ONE_HOT};5.jpg,1,1,0", "line 6: .* marks cat, dog"),
    ],
)
def test_unclear_tables_are_refused(tmp_path, files, cause):
    with pytest.raises(UserError, match=cause):
        counts(lay_out(tmp_path, files) / "a.csv")


def test_na_is_a_class_among_other_codes(tmp_path):
    lay_out(tmp_path, "{1,2,3}.jpg a.csv:id,label;1,EU;2,AS;3,NA")
    assert counts(tmp_path / "a.csv") == {"train": {"AS": 1, "EU": 1, "NA": 1}}
