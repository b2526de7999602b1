import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from dre_jax import UserError
from dre_jax.config.fields import read_config
from dre_jax.config.schema import DataConfig
from dre_jax.data.decoding import images
from dre_jax.data.decoding.survey import ReadOptions
from dre_jax.data.loading import locate, read_dataset
from dre_jax.runs.run_data import new_splits
from tests.helpers import picture, plan, splits_of, write_image

IMAGES, LABELS = picture(0, (20, 8, 8, 3)), np.arange(20) % 2
NAMES = np.array(["café", "犬"])


def load(data, **settings):
    return splits_of({"data": settings}, data)


def make(root, *paths):
    for index, path in enumerate(paths):
        write_image(root / path, picture(index), format="PNG")
    return root


def test_every_form_of_the_same_data_gives_the_same_run(tmp_path):
    rows = []
    for index in reversed(range(20)):
        name = unicodedata.normalize("NFD", NAMES[LABELS[index]])
        path = (
            f"pets/{name}/{'more/' * (index % 3 == 0)}é {index}.{('PNG', 'bmp', 'Tiff')[index % 3]}"
        )
        write_image(tmp_path / path, IMAGES[index])
        rows.append(f"{path};{name}".replace("/", "\\"))
    (tmp_path / "pets.csv").write_text(
        "My pets\r\n\r\nFile;Class\r\n" + "\r\n".join(rows), "utf-8-sig"
    )
    np.savez(tmp_path / "pets.npz", X_train=IMAGES, y_train=LABELS[:, None] + 1, class_names=NAMES)
    forms = [
        (IMAGES, NAMES[LABELS].astype(object)),
        {"x_train": IMAGES, "y_train": np.eye(2)[LABELS], "class_names": NAMES},
        *(tmp_path / name for name in ("pets", "pets.csv", "pets.npz")),
    ]
    loaded = [load(form) for form in forms]
    assert len({data.fingerprint for data in loaded}) == 1
    assert (len(loaded[0].train), len(loaded[0].val), len(loaded[0].test)) == (16, 2, 2)


def test_hidden_and_system_files_are_no_classes(tmp_path):
    make(tmp_path, "dog/a.png", "cat/a.jpg", ".ipynb_checkpoints/a.png", "__MACOSX/cat/a.jpg")
    for name in (".DS_Store", "Thumbs.db", "cat/._a.jpg", "cat/notes.txt"):
        (tmp_path / name).write_text("junk")
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    dataset = read_dataset(str(tmp_path), ReadOptions())
    assert (dataset.class_names, len(dataset.train)) == (("cat", "dog"), 2)
    assert_array_equal(dataset.train.images()[0], picture(1))


def test_split_folders_with_missing_classes(tmp_path, capsys):
    train = [f"Train/{name}/a.png" for name in ("2", "10", "7")]
    data = load(make(tmp_path, *train, "VALID/10/a.png", "test/7/a.png", "test/11/a.png"))
    assert data.class_names == ("2", "7", "10", "11")
    assert (data.val.labels.tolist(), data.test.labels.tolist()) == ([2], [1, 3])
    assert "no training images of 11" in capsys.readouterr().out


def test_a_class_may_be_called_train_and_a_single_image_is_trained_on(tmp_path):
    data = load(make(tmp_path, "train/a.png", *(f"bus/{n}.png" for n in range(9))))
    assert data.class_names == ("bus", "train")
    assert 1 in data.train.labels


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["a.png"], "no class folders"),
        (["cat/a.png", "cat/b.png"], "at least two classes"),
        (["cat/a.png", "dog/a.png"], "Add images"),
        (["train/a.png", "test/a.png"], "no class folders"),
        (["train/cat/a.png", "extra/cat/a.png"], "other folders of images: extra"),
        (["val/cat/a.png", "valid/cat/a.png"], "both the val split"),
        (["test/cat/a.png"], "no training split"),
        (["train/cat/a.png", "train/dog/a.png", "test/Cat/a.png"], "Spell it the same way"),
    ],
)
def test_unclear_folders_are_refused(tmp_path, paths, cause):
    with pytest.raises(UserError, match=cause):
        load(make(tmp_path, *paths))


def test_unreadable_images_are_listed_and_can_be_skipped(tmp_path, capsys):
    make(tmp_path, *(f"{name}/{n}.png" for name in "ab" for n in range(5)))
    (tmp_path / "a/empty.jpg").touch()
    (tmp_path / "b/cut.png").write_bytes((tmp_path / "a/0.png").read_bytes()[:99])
    with pytest.raises(UserError, match=r"(?s)2 images.*empty\.jpg.*cut\.png.*--skip-unreadable"):
        load(tmp_path)
    data = load(tmp_path, skip_unreadable=True)
    assert len(data.train) + len(data.val) + len(data.test) == 10
    assert "cut.png" in capsys.readouterr().out


def test_the_cache_decodes_once_also_for_two_runs_and_notices_changes(tmp_path, monkeypatch):
    source, reads, read_image = str(make(tmp_path, "a/1.bmp", "b/1.bmp")), [], images.read_image
    monkeypatch.setattr(images, "read_image", lambda *a: reads.append(a) or read_image(*a))
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: read_dataset(source, ReadOptions()).train, range(2))
    assert len(reads) == 2
    assert isinstance(second.store, np.memmap)
    write_image(tmp_path / "a/1.bmp", picture(9), format="PNG")
    assert_array_equal(read_dataset(source, ReadOptions()).train.images()[0], picture(9))
    assert_array_equal(first.images()[0], picture(0))


@pytest.mark.parametrize(
    ("sizes", "shape", "stem"),
    [
        ([(10, 20)] * 2 + [(9, 9)], (10, 20, 1), "cifar"),
        ([(30, 40), (50, 32, 3), (90, 90)], (32, 32, 3), "strided"),
        ([(200, 300, 3)], (96, 96, 3), "imagenet"),
    ],
)
def test_defaults_follow_the_images(tmp_path, sizes, shape, stem):
    for name in "ab":
        for index, size in enumerate(sizes * 2):
            write_image(tmp_path / name / f"{index}.png", picture(index, size))
    own = plan(None, tmp_path).trainer
    assert (own.data.train.image_shape, own.config.model.stem) == (shape, stem)
    assert len(own.config.data.mean) == shape[-1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x_train": IMAGES / 255}, "x_train must be uint8"),
        ({"y_train": LABELS[1:]}, "y_train needs one label"),
        ({"y_train": LABELS / 2}, "y_train has NaN or fractions"),
        ({"y_train": np.array([None, "a"] * 10)}, "y_train has missing labels"),
        ({"x_test": IMAGES}, "It has: x_train, y_train, x_test"),
        ({"x_tset": IMAGES}, "x_tset belongs to no known split"),
        ({"x_val": IMAGES[:0], "y_val": LABELS[:0]}, "x_val is empty"),
        ({"class_names": ["a"]}, "does not fit the 1 class_names"),
        ({"y_train": NAMES[LABELS], "class_names": ["café", "b"]}, "not in class_names: 犬"),
    ],
)
def test_bad_arrays_are_named(change, cause):
    with pytest.raises(UserError, match=cause):
        load({"x_train": IMAGES, "y_train": LABELS} | change)


def test_a_known_name_wins_over_a_folder(tmp_path, monkeypatch):
    (tmp_path / "mnist").mkdir()
    monkeypatch.chdir(tmp_path)
    assert (locate("mnist"), locate("./mnist")) == ("mnist", str(tmp_path / "mnist"))


@pytest.mark.parametrize(
    ("levels", "expected", "pixels"),
    [
        ((29_300, 29_400), (29_300, 29_400), (0, 255)),
        ((16, 4095), (16, 4095), (0, 255)),
        ((257, 51_400), "full", (1, 200)),
    ],
)
def test_deep_images_get_one_range(tmp_path, levels, expected, pixels):
    deep = np.uint16(levels)[LABELS, None, None].repeat(8, axis=1).repeat(8, axis=2)
    for index, image in enumerate(deep):
        write_image(tmp_path / str(LABELS[index]) / f"{index}.png", image)
    for source in (tmp_path, (deep, LABELS)):
        config, data, *_ = new_splits(read_config(None), source)
        assert config.data.pixel_range == expected
        assert_array_equal(data.train.images()[:, 0, 0, 0], np.array(pixels)[data.train.labels])


def test_a_hot_pixel_does_not_set_the_range():
    deep = np.random.default_rng(0).integers(1000, 2000, (20, 64, 64), np.uint16)
    deep[0, 0, 0] = 65535
    low, high = new_splits(read_config(None), (deep, LABELS))[0].data.pixel_range
    assert low == 1000
    assert 2000 <= high <= 3000


def test_cropping_is_noted_and_stretching_keeps_the_ends(capsys):
    strips = np.zeros((20, 16, 240, 1), np.uint8)
    strips[:, :, :30] = 255
    assert load((strips, LABELS)).train.images().max() == 0
    assert "cuts off 93% of a picture" in capsys.readouterr().out
    assert load((strips, LABELS), stretch=True).train.images().max() == 255


def test_grey_pictures_saved_in_colour_get_one_channel(tmp_path):
    for index in range(20):
        write_image(tmp_path / str(index % 2) / f"{index}.jpg", IMAGES[index, ..., [0, 0, 0]].T)
    assert load(tmp_path).train.image_shape == (8, 8, 1)
    assert load(tmp_path, mean=(0.5,) * 3).train.image_shape == (8, 8, 3)
    write_image(tmp_path / "1/colour.jpg", IMAGES[0])
    assert load(tmp_path).train.image_shape == (8, 8, 3)


def test_a_size_of_one_point_zero_is_all():
    sizes = [len(load((IMAGES, LABELS), train_size=size).train) for size in (1.0, "1.0", "1")]
    assert sizes == [16, 16, 1]


def test_an_array_that_is_not_used_is_named(capsys):
    load({"x_train": IMAGES, "y_train": LABELS, "sample_weight": LABELS})
    assert "without effect: sample_weight" in capsys.readouterr().out


def test_a_damaged_cache_or_a_read_only_home_only_costs_time(tmp_path, monkeypatch):
    source = str(make(tmp_path / "photos", "a/1.png", "b/1.png"))
    request = ReadOptions(DataConfig(dir=str(tmp_path / "cache")))
    expected = read_dataset(source, request).train.images()
    next(tmp_path.glob("cache/decoded/*/*.bin")).write_bytes(bytes(5000))
    assert_array_equal(read_dataset(source, request).train.images(), expected)
    (tmp_path / "home").mkdir(0o555)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "home" / name)
    assert_array_equal(read_dataset(source, ReadOptions()).train.images(), expected)
    assert not any((tmp_path / "home").iterdir())
