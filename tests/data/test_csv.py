import collections

import numpy as np
import pytest

from dre_jax import UserError
from dre_jax.config.schema import DataConfig
from dre_jax.data.listing.csv_files import list_csv
from dre_jax.data.listing.layout import list_images
from tests.helpers import plan, write_image


@pytest.fixture
def listed(tmp_path):
    (tmp_path / "img").mkdir()
    for name in ("a.png", "é,1.JPG"):
        (tmp_path / "img" / name).touch()

    def read(text, encoding="utf-8", **fields):
        (tmp_path / "list.csv").write_bytes(text.encode(encoding))
        found = collections.defaultdict(list)
        for each in list_images(tmp_path / "list.csv", DataConfig(**fields)).examples:
            found[each.split].append((each.path.removeprefix(f"{tmp_path}/"), each.label))
        return found

    return read


EXPECTED = {"train": [("img/a.png", "1"), ("img/é,1.JPG", "2")]}


@pytest.mark.parametrize(
    "text",
    [
        'path,label\nimg/a.png,1\n"img/é,1.JPG",2\n',
        'img/a.png,1\n"img/é,1.JPG",2',
        "sep=;\r\nLabel;File Name\r\n1;img\\a.png\r\n;\r\n\r\n2;.\\img\\é,1.JPG\r\n",
        "Pets, 2026;\nmade for a.png\n\nBild;Art\nimg/a.png;1,0\nimg/é,1.JPG;2,0\n",
        "\tpath\tlabel\tnotes\r0\t img/a.png \t1.0\tx\r1\timg/é,1.JPG\t2.0\r",
        '```csv\npath,label\nimg/a.png,1\n"img/É,1.jpg",2\n```\n',
        "# path|label\nIMG/A.PNG|1\n# a remark\nimg/É,1.jpg|2\n",
        "image;level\nimg/a;1\nimage;level\nimg/é,1;2\nimg/a;1\n",
        "path;label\nC:\\Users\\me\\img\\a.png;1\nC:\\Users\\me\\img\\é,1.JPG;2\n",
        "path;label\nimg/a.png;1.000e+00\nimg/é,1.JPG;2.000e+00\n",
        ";path;label;\n;img/a.png;1;\n;img/é,1.JPG;2;\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_the_same_table_as_people_save_it(listed, text, encoding):
    assert listed(text, encoding) == EXPECTED


@pytest.mark.parametrize("header", ["", "path;label;split\n"])
def test_a_split_column(listed, header):
    found = listed(header + "img/a.png;1;Train\nimg/é,1.JPG;2;valid")
    assert found == {"train": EXPECTED["train"][:1], "val": EXPECTED["train"][1:]}


def test_a_missing_file_is_never_taken_for_another_of_its_name(listed):
    found = listed("path;label\nC:\\x\\img\\é,1.JPG;1\nC:\\x\\gone\\img\\a.png;2")
    assert found["train"][1] == ("C:\\x\\gone\\img\\a.png", "2")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no rows"),
        ("path,label\nimg/a.png,\n", "No image of .* has a label"),
        ("path,label\n", "a header but no rows"),
        ("path,label\nimg/a.png,?\n\nb.png,\n", "No image of .* has a label"),
        ("path,label\nimg/a.png,1\nb.png,#N/A\n", "line 3: .* a spreadsheet's error"),
        ("path,label\nimg/a.png,1\nb.png,1\n,2\n", "line 4: it names no image"),
        ("path,label\nimg/a.png,cat,tabby\n", "line 2: it has 3 cells"),
        ('path,label\nimg/a.png,"cat\nb.png,dog\n', "quotation mark"),
        ("path,label\nimg/a.png,1\nimg/a.png,2\n", "another label on line 2"),
        ("path,label,split\nimg/a.png,1,dev\n", "the split 'dev'"),
        ("path,colour,size\nimg/a.png,red,3\n", "holds the label, among 'colour', 'size'"),
    ],
)
def test_what_is_unclear_is_refused(listed, text, cause):
    with pytest.raises(UserError, match=cause):
        listed(text)


@pytest.mark.parametrize("mark", [".", ","])
def test_example_weights_follow_their_images_through_the_splits(tmp_path, mark):
    rows = ["file;Weight;kind"]
    for level in range(20):
        write_image(tmp_path / f"{level}.png", np.full((4, 4), level, np.uint8))
        rows.append(f"{level}.png;{level}{mark}5;{'ab'[level % 2]}")
    (tmp_path / "a.csv").write_text("\n".join(rows))
    levels = np.arange(20, dtype=np.uint8)
    arrays = {"x_train": np.tile(levels[:, None, None, None], (1, 4, 4, 1)), "y_train": levels % 2}
    for data in (tmp_path / "a.csv", arrays | {"weight": levels + 0.5}):
        train = plan({"data.example_weights": "weight"}, data).trainer.data.train
        assert 10 < len(train) < 18
        assert train.weights.tolist() == (train.images()[:, 0, 0, 0] + 0.5).tolist()


@pytest.mark.parametrize("cell", ["", "-1", "1,000", "nan", "high"])
def test_a_weight_that_is_no_plain_number_is_named(tmp_path, cell):
    (tmp_path / "a.png").touch()
    (tmp_path / "a.csv").write_text(f"path;label;w\na.png;x;1\nb.png;y;{cell}\n")
    with pytest.raises(UserError, match="line 3: its weight"):
        list_csv(tmp_path / "a.csv", DataConfig(example_weights="w"))
