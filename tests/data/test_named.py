import gzip
import os
import pickle
import shutil

import numpy as np
import pytest
import scipy.io
from numpy.testing import assert_array_equal

from dre_jax import UserError
from dre_jax.config.schema import DataConfig
from dre_jax.data.decoding.survey import ReadOptions
from dre_jax.data.loading import read_dataset
from dre_jax.data.named.catalogue import SOURCES
from tests.helpers import picture, refusal, write_image

IMAGES, LABELS = picture(0, (4, 32, 32, 3)), np.uint8([3, 0, 9, 1])
PLANES = IMAGES.transpose(0, 3, 1, 2).reshape(4, -1)
NAMES = [f"name{number}" for number in range(100)]


def read(name, root, **settings):
    return read_dataset(name, ReadOptions(DataConfig(dir=str(root), **settings)))


def write_cifar10(root):
    folder = root / "cifar-10-batches-bin"
    folder.mkdir()
    for name in ("test_batch", *(f"data_batch_{n}" for n in range(1, 6))):
        np.column_stack([LABELS, PLANES]).tofile(folder / f"{name}.bin")
    (folder / "batches.meta.txt").write_text("\r\n".join(NAMES[:10]) + "\n\n")
    return folder


def write_cifar10_archive(root):
    shutil.make_archive(root / "cifar-10-binary", "gztar", root, write_cifar10(root).name)
    shutil.rmtree(root / "cifar-10-batches-bin")


def write_cifar100(root):
    folder = root / "cifar-100-binary"
    folder.mkdir()
    for name in ("train", "test"):
        np.column_stack([LABELS + 1, LABELS, PLANES]).tofile(folder / f"{name}.bin")
    (folder / "fine_label_names.txt").write_text("\n".join(NAMES))


def write_pickles(folder, files, protocol=2):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(pickle.dumps(content, protocol))


def write_torchvision10(root):
    batch = {"data": PLANES, "labels": LABELS.tolist()}
    files = dict.fromkeys(("test_batch", *(f"data_batch_{n}" for n in range(1, 6))), batch)
    write_pickles(
        root / "cifar-10-batches-py", files | {"batches.meta": {"label_names": NAMES[:10]}}
    )


def write_torchvision100(root):
    batch = {b"data": PLANES, b"fine_labels": LABELS.tolist()}
    files = {"train": batch, "test": batch, "meta": {"fine_label_names": NAMES}}
    write_pickles(root / "cifar-100-python", files, protocol=5)


def write_svhn(root):
    content = {"X": np.moveaxis(IMAGES, 0, 3), "y": np.where(LABELS == 0, 10, LABELS)[:, None]}
    for split in ("train", "test"):
        scipy.io.savemat(root / f"{split}_32x32.mat", content)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("cifar10", write_cifar10),
        ("cifar10", write_cifar10_archive),
        ("cifar10", write_torchvision10),
        ("cifar100", write_cifar100),
        ("cifar100", write_torchvision100),
        ("svhn", write_svhn),
    ],
)
def test_layouts(name, write, tmp_path):
    write(tmp_path)
    dataset = read(name, tmp_path)
    assert_array_equal(dataset.test.images(), IMAGES)
    assert_array_equal(dataset.test.labels, LABELS)
    assert len(dataset.train) == (20 if name == "cifar10" else 4)
    assert dataset.class_names[3] == ("3" if name == "svhn" else "name3")


@pytest.mark.parametrize("size", [0, 5000, 3073])
def test_a_truncated_file_is_named(size, tmp_path, capsys):
    os.truncate(write_cifar10(tmp_path) / "data_batch_3.bin", size)
    message = refusal(capsys, "--config", "cifar10", f"--config.data.dir={tmp_path}")
    assert "data_batch_3.bin is truncated" in message


def test_a_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_pickles(tmp_path / "cifar-100-python", {"train": Trap()})
    with pytest.raises(UserError, match="it would run"):
        read("cifar100", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", sorted(set(SOURCES) - {"digits"}))
def test_offline_the_error_says_what_to_put_where(name, tmp_path):
    with pytest.raises(UserError, match=f"http.* put .*{tmp_path}"):
        read(name, tmp_path)


def write_idx(folder, suffix):
    folder.mkdir(parents=True)
    for prefix in ("train", "t10k"):
        for kind, array in (("images-idx3", IMAGES[..., 0]), ("labels-idx1", LABELS)):
            content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            content += array.tobytes()
            content = gzip.compress(content) if suffix else content
            (folder / f"{prefix}-{kind}-ubyte{suffix}").write_bytes(content)


@pytest.mark.parametrize(
    ("name", "other", "folder", "suffix"),
    [
        ("mnist", "fashion_mnist", "mnist", ""),
        ("mnist", "fashion_mnist", "MNIST/raw", ""),
        ("fashion_mnist", "mnist", "FashionMNIST/raw", ".gz"),
        ("fashion_mnist", "mnist", "fashion-mnist", ".gz"),
    ],
)
def test_idx_sets_are_found_and_never_mistaken(name, other, folder, suffix, tmp_path):
    write_idx(tmp_path / folder, suffix)
    for root in (tmp_path, tmp_path / folder):
        assert_array_equal(read(name, root).train.images(), IMAGES[..., :1])
        with pytest.raises(UserError, match="download failed"):
            read(other, root)
    os.truncate(tmp_path / folder / f"t10k-images-idx3-ubyte{suffix}", 99)
    with pytest.raises(UserError, match=r"t10k-images.* is truncated"):
        read(name, tmp_path)


@pytest.mark.parametrize("val_folder", ["images", "{}"])
def test_tiny_imagenet(val_folder, tmp_path):
    folder, wnids = tmp_path / "tiny-imagenet-200", ["n03", "n01", "n02"]
    for index, wnid in enumerate(wnids):
        write_image(folder / f"train/{wnid}/images/0.JPEG", IMAGES[index], format="PNG")
        (folder / f"train/{wnid}/{wnid}_boxes.txt").touch()
        write_image(folder / f"val/{val_folder.format(wnid)}/val_{index}.JPEG", IMAGES[0, ..., 0])
    (folder / "wnids.txt").write_text("\n".join(wnids))
    lines = (f"val_{index}.JPEG\t{wnid}\t0\t0\t9\t9\n" for index, wnid in enumerate(wnids))
    (folder / "val/val_annotations.txt").write_text("".join(lines))
    assert read("tiny_imagenet", tmp_path).test.labels.tolist() == [2, 0, 1]
    first = read("tiny_imagenet", tmp_path, classes=2)
    assert (first.class_names, first.test.labels.tolist()) == (("n01", "n02"), [0, 1])
    assert_array_equal(first.train.images(), IMAGES[1:3])


@pytest.mark.parametrize(
    ("name", "folder"), [("imagenette", "imagenette2-160"), ("imagewoof", "imagewoof2-320")]
)
def test_fast_ai_sets(name, folder, tmp_path):
    for path in ("train/n1", "train/n2", "val/n2"):
        write_image(tmp_path / folder / path / "a.JPEG", picture(0, (30, 40, 3)))
    dataset = read(name, tmp_path)
    assert (dataset.train.image_shape, dataset.test.labels.tolist()) == ((160, 160, 3), [1])
    assert dataset.val is None


def test_retinopathy_keeps_a_patients_eyes_together(tmp_path):
    rows = [(f"{patient}_{eye}", patient % 5) for patient in range(20) for eye in ("left", "right")]
    for index, (name, _) in enumerate(rows):
        pixels = np.full((8, 8, 3), index // 2, np.uint8)
        write_image(tmp_path / f"retinopathy/train/{name}.jpeg", pixels, format="PNG")
    text = "image,level\n" + "".join(f"{name},{level}\n" for name, level in rows)
    (tmp_path / "retinopathy/trainLabels.csv").write_text(text)
    five, two = read("retinopathy", tmp_path), read("retinopathy_binary", tmp_path)
    patients = {name: split.images()[:, 0, 0, 0] for name, split in five.splits().items()}
    assert [len(set(own)) for own in patients.values()] == [14, 2, 4]
    assert_array_equal(five.test.labels, patients["test"] % 5)
    assert_array_equal(two.train.labels, two.train.images()[:, 0, 0, 0] % 5 > 0)
    referable = read("retinopathy_referable", tmp_path).train
    assert_array_equal(referable.labels, referable.images()[:, 0, 0, 0] % 5 > 1)
    assert list(np.bincount(referable.labels)) == [np.sum(five.train.labels < 2)] * 2
