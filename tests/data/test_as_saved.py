"""Files as cameras, instruments and labelling tools save them, against the plain form."""

import json

import numpy as np
import pillow_heif
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms

import dre_jax
from dre_jax import UserError
from dre_jax.config.schema import DataConfig
from dre_jax.data.decoding.images import ImageForm, read_image
from dre_jax.data.decoding.survey import ReadOptions
from dre_jax.data.listing.layout import list_images
from dre_jax.data.loading import read_dataset
from tests.helpers import STORED, picture, scene, write_image

GREY = picture(0, (16, 16, 1))


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize(
    ("stored", "tags"),
    [
        (np.uint16(255 - GREY) * 257, {"photometric": "miniswhite"}),
        (np.uint16(255 - GREY) * 257, {"photometric": "miniswhite", "compression": "lzw"}),
        (255 - GREY, {"photometric": "miniswhite"}),
        (np.float32(1 - GREY / 255), {"photometric": "miniswhite"}),
        (np.uint16(GREY) * 257, {"compression": "zlib", "predictor": True, "tile": (16, 16)}),
        (np.uint16(GREY[::-1, ::-1]) * 257, {"extratags": [(274, "H", 1, 3)]}),
        (np.uint32(GREY) * 257, {"bigtiff": True}),
        (np.float64(GREY / 255), {}),
    ],
)
def test_a_tiffs_tags_are_followed(tmp_path, stored, tags, byteorder):
    tifffile.imwrite(tmp_path / "a.tif", stored[..., 0], byteorder=byteorder, **tags)
    assert_array_equal(read_image(str(tmp_path / "a.tif"), ImageForm(GREY.shape)), GREY)


def with_red_and_green_swapped():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"gXYZ", b"rXYZ").replace(b"????", b"gXYZ")
    return swapped.replace("sRGB".encode("utf-16-be"), "sGRB".encode("utf-16-be"))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "deep.tif", "alpha.png"])
def test_a_colour_profile_is_followed_by_new_models_alone(tmp_path, name):
    pixels, profile, path = scene(0, 16), with_red_and_green_swapped(), str(tmp_path / name)
    if name == "deep.tif":
        tifffile.imwrite(path, np.uint16(pixels) * 257, iccprofile=profile)
    else:
        Image.fromarray(pixels).convert("RGBA" if "alpha" in name else "RGB").save(
            path, icc_profile=profile
        )
    assert_allclose(read_image(path, ImageForm(pixels.shape)), pixels[..., [1, 0, 2]], atol=1)
    released = dre_jax.load(STORED / "model_v2.safetensors").network.preprocess.form
    assert_array_equal(read_image(path, released._replace(shape=pixels.shape)), pixels)


def test_a_damaged_profile_is_passed_over(tmp_path):
    path = write_image(tmp_path / "a.png", picture(0), icc_profile=b"nonsense")
    assert_array_equal(read_image(str(path), ImageForm((8, 8, 3))), picture(0))


def test_a_heic_file_is_not_read_from_its_thumbnail(tmp_path):
    pillow_heif.register_heif_opener()
    Image.fromarray(picture(0, (256, 256, 3))).save(tmp_path / "a.heic", thumbnails=[64])
    loaded, form = Image.open(tmp_path / "a.heic").copy(), ImageForm((16, 16, 3))
    assert_array_equal(read_image(str(tmp_path / "a.heic"), form), read_image(loaded, form))


def test_cropping_is_judged_by_class(tmp_path, capsys):
    for row in range(30):
        write_image(
            tmp_path / ("long" if row < 2 else "ab"[row % 2]) / f"{row}.png",
            picture(row, (8, 40 if row < 2 else 8, 3)),
        )
    read_dataset(str(tmp_path), ReadOptions())
    assert "80% of a picture of long" in capsys.readouterr().out


def labels(path, **fields):
    return [each.label for each in list_images(path, DataConfig(**fields)).examples]


@pytest.fixture
def leaves(tmp_path):
    for row in range(4):
        write_image(tmp_path / "leaf" / f"{row}.png", picture(row))
    return tmp_path


def test_columns_parted_by_spaces_and_without_a_header(leaves, capsys):
    lines = [f"leaf/{row}.png  {row % 2}.0   {'mono' if row else 'poly'}\n" for row in range(4)]
    (leaves / "labels.csv").write_text("".join(lines))
    assert labels(leaves / "labels.csv") == [*"0101"]
    assert "under 2; columns not used: 3" in capsys.readouterr().out
    assert labels(leaves / "labels.csv", label_column="3") == ["poly", "mono", "mono", "mono"]


def test_a_table_beside_the_one_folder_of_images_is_read(leaves):
    (leaves / "dataset.csv").write_text("id,rust,miner\n0,0,1\n1,0,1\n2,0,0\n3,1,0\n")
    assert labels(leaves, label_column="rust") == [*"0001"]
    with pytest.raises(UserError, match="needs one column 'rest'"):
        labels(leaves, label_column="rest")


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_metadata_beside_numbered_folders(tmp_path, suffix):
    rows = [{"file_name": f"{row // 4:03}/{row}.png", "label": "ab"[row % 2]} for row in range(8)]
    for seed, row in enumerate(rows):
        write_image(tmp_path / "train" / row["file_name"], picture(seed))
    lines = (
        map(json.dumps, rows)
        if suffix == "jsonl"
        else map(",".join, [rows[0], *map(dict.values, rows)])
    )
    (tmp_path / f"train/metadata.{suffix}").write_text("\n".join(lines))
    assert labels(tmp_path) == [*"abababab"]


@pytest.mark.parametrize(
    "form",
    [
        "{}",
        '{{"choices": {}}}',
        '[{{"id": 7, "value": {{"choices": {}}}}}]',
        '[{{"taxonomy": [{}]}}]',
    ],
)
@pytest.mark.parametrize("listed", [json.dumps, repr])
def test_a_list_in_a_cell_is_one_label_or_names_its_line(leaves, form, listed):
    def read(last):
        cells = [form.format(listed(names)) for names in (["a"], ["b"], last)]
        (leaves / "t.tsv").write_text(
            "image\tlabel\n" + "".join(f"leaf/{r}.png\t{c}\n" for r, c in enumerate(cells))
        )
        return labels(leaves / "t.tsv")

    assert read(["a"]) == [*"aba"]
    assert read([]) == [*"ab"]
    assert len(read(["a", "b"])) == 3
