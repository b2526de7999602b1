"""Whatever a reader is given, it returns a result or raises a UserError."""

import contextlib
import io
import json
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

from dre_jax import UserError
from dre_jax.calibration import load_calibrator
from dre_jax.config.schema import DataConfig
from dre_jax.data.decoding.images import ImageForm, read_image, try_each
from dre_jax.data.decoding.survey import ReadOptions
from dre_jax.data.listing.csv_table import read_columns
from dre_jax.data.listing.layout import list_images
from dre_jax.data.loading import read_dataset
from dre_jax.data.named.download import extract
from dre_jax.inference import model_file, tensor_file
from dre_jax.runs.predictions import read_predictions
from tests.helpers import STORED, picture

many = settings(max_examples=150)


@contextlib.contextmanager
def refusable():
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(UserError):
        yield Path(folder)


@st.composite
def damaged(draw, content):
    result = bytearray(content)
    for _ in range(draw(st.integers(0, 3))):
        result[draw(st.integers(0, len(result) - 1))] = draw(st.integers(0, 255))
    return bytes(result[: draw(st.none() | st.integers(0, len(result)))])


def words(text):
    return st.sampled_from(text.split(" "))


CELLS = (
    words("a.png b.png ../a.png /x/a.png C:\\a.png 1 0 1.0 0.5 1e999 1e+99 nan -inf NA ² test val")
    | words('cat  " a\nb # \0 ' + "x" * 300)
    | st.text(max_size=3)
)
HEADERS = words("path label id split cat p_cat logit_0 p input action other 0 1")


@st.composite
def tables(draw):
    width, mark = draw(st.integers(1, 4)), draw(st.sampled_from(",;\t"))
    header = draw(st.lists(HEADERS, min_size=width, max_size=width))
    rows = draw(st.lists(st.lists(CELLS, min_size=width, max_size=width), max_size=4))
    encoding = draw(st.sampled_from(["utf-8", "utf-16", "cp1252"]))
    return "\n".join(map(mark.join, [header, *rows])).encode(encoding, "replace")


@pytest.mark.parametrize(
    "read",
    [
        lambda path: list_images(path, DataConfig()),
        lambda path: read_columns(path, ("input", "label"), ("input", "action")),
        read_predictions,
    ],
)
@many
@given(tables() | st.binary(max_size=40))
def test_tables(read, content):
    with refusable() as folder:
        (folder / "a.png").touch()
        (folder / "a.csv").write_bytes(content)
        assert read(folder / "a.csv") is not None


FOLDERS = words("train test Val_Set images cat dog unknown é[1]")
FILES = words("1.jpg 2.png cat.1.jpg cat_2.jpg dog3.jpg dog4.jpg a.txt a.csv")


@many
@given(
    st.lists(st.tuples(st.lists(FOLDERS, max_size=3), FILES), max_size=10),
    st.sampled_from(["auto", "auto", "folders", "subfolders", "file_names"]),
    st.sampled_from([None, None, None, "(cat)|dog", "("]),
)
def test_layouts(paths, layout, pattern):
    with refusable() as root:
        for folders, name in paths:
            root.joinpath(*folders).mkdir(parents=True, exist_ok=True)
            root.joinpath(*folders, name).write_text("id,label\n1,a\n2,b\ndog3,a")
        splits = list_images(root, DataConfig(layout=layout, label_pattern=pattern))
        assert splits.examples
        assert all(example.labels for example in splits.examples)


def packed(suffix, names):
    content = io.BytesIO()
    if suffix == ".zip":
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
            for name in names:
                archive.writestr(zipfile.ZipInfo(name), "text")
    else:
        with tarfile.open(fileobj=content, mode="w") as archive:
            for name in names:
                archive.addfile(tarfile.TarInfo(name))
    return content.getvalue()[: None if suffix == ".zip" else 512 * (len(names) + 2)]


NAMES = st.sampled_from(["set/a", "set/a/b", "set", "../a", "/a", ".", "", "set/" + "x" * 300])


@many
@given(st.data(), st.sampled_from([".zip", ".tar"]), st.lists(NAMES, max_size=3, unique=True))
def test_archives(data, suffix, names):
    with refusable() as folder:
        (path := folder / f"a{suffix}").write_bytes(data.draw(damaged(packed(suffix, names))))
        assert extract(path, "set", folder / "out").is_dir()
        assert {each.name for each in folder.iterdir()} == {path.name, "out"}


ARRAYS = arrays.arrays(
    st.sampled_from(["u1", "u2", "i8", "f4", "?", "U2", "S2", "c8"]),
    arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3),
)
SOUND = {
    **{"x_train": picture(0, (2, 4, 4, 3)), "y_train": [0, 1], "class_names": ["a", "b"]},
    **{"logits": np.eye(2), "labels": [0, 1]},
}
KEYS = st.sampled_from([*SOUND, "format_version", "out_of_fold", "unknown_threshold", "x_test"])


@pytest.mark.parametrize(
    "read", [lambda path: read_dataset(str(path), ReadOptions()), read_predictions]
)
@many
@given(st.data(), st.dictionaries(KEYS, ARRAYS, max_size=2))
def test_arrays(read, data, changed):
    np.savez(content := io.BytesIO(), **SOUND | changed)
    with refusable() as folder:
        whole = content.getvalue()
        (folder / "a.npz").write_bytes(whole if changed else data.draw(damaged(whole)))
        assert read(folder / "a.npz").class_names


@many
@given(st.data(), st.sampled_from(["PNG", "JPEG", "TIFF", "GIF", "BMP"]))
def test_images(data, kind):
    Image.fromarray(picture(0)).save(content := io.BytesIO(), kind)
    with refusable() as folder:
        (folder / "a").write_bytes(data.draw(damaged(content.getvalue())))
        (found,) = try_each(
            lambda path: read_image(path, ImageForm((4, 4, 3))), [str(folder / "a")]
        )
        assert isinstance(found, str) or found.shape == (4, 4, 3)


VALUES = st.sampled_from([None, 0, -1, 1.5, "x", [], [0], [[1]], {}, {"name": 1}, True])
MODEL = STORED / "run_v1/model.safetensors"


@st.composite
def altered(draw, value):
    if not (isinstance(value, dict) and value) or draw(st.integers(0, 4)) == 0:
        return draw(VALUES)
    key = draw(st.sampled_from(sorted(value)))
    rest = {name: item for name, item in value.items() if name != key}
    return rest if draw(st.booleans()) else rest | {key: draw(altered(value[key]))}


@many
@given(st.data(), st.booleans())
def test_model_files(data, has_checksum):
    header, tensors = model_file.FORMAT.read(MODEL)
    with refusable() as folder:
        if has_checksum:
            text = json.dumps(data.draw(altered(header)))
            notes = {"dre_jax": text, "sha256": tensor_file.checksum(text, tensors)}
            safetensors.numpy.save_file(tensors, folder / "a", notes | {"format_version": "1"})
        else:
            (folder / "a").write_bytes(data.draw(damaged(MODEL.read_bytes())))
        assert model_file.read_model(folder / "a").network


@given(altered(json.loads((STORED / "calibrator_v2.json").read_text())))
def test_calibrator_files(content):
    with refusable() as folder:
        (folder / "a.json").write_text(json.dumps(content))
        assert load_calibrator(folder / "a.json")
