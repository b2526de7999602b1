"""CIFAR-10 and CIFAR-100 (Krizhevsky 2009), in the binary layout or as torchvision leaves them."""

import pickle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dre_jax.data.dataset import Dataset, Split
from dre_jax.data.named.download import Remote, damaged, unpacked

_SITE = "https://www.cs.toronto.edu/~kriz/"
_PIXELS = 3 * 32 * 32


class CifarFiles(NamedTuple):
    versions: dict[str, Remote]  # By folder: binary, then pickled.
    train_files: tuple[str, ...]
    test_file: str
    names_files: tuple[str, str]
    label_bytes: int
    key_prefix: str
    classes: int


CIFAR10 = CifarFiles(
    versions={
        "cifar-10-batches-bin": Remote(
            _SITE + "cifar-10-binary.tar.gz",
            "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        ),
        "cifar-10-batches-py": Remote(
            _SITE + "cifar-10-python.tar.gz", "md5:c58f30108f718f92721af3b95e74349a"
        ),
    },
    train_files=tuple(f"data_batch_{number}" for number in range(1, 6)),
    test_file="test_batch",
    names_files=("batches.meta.txt", "batches.meta"),
    label_bytes=1,
    key_prefix="",
    classes=10,
)
CIFAR100 = CifarFiles(
    versions={
        "cifar-100-binary": Remote(
            _SITE + "cifar-100-binary.tar.gz",
            "sha256:58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        ),
        "cifar-100-python": Remote(
            _SITE + "cifar-100-python.tar.gz", "md5:eb9058c3a382ffc7106e4002c42a8d85"
        ),
    },
    train_files=("train",),
    test_file="test",
    names_files=("fine_label_names.txt", "meta"),
    label_bytes=2,
    key_prefix="fine_",
    classes=100,
)


def read_cifar(files: CifarFiles, root: Path) -> Dataset:
    folder = unpacked(root, files.versions)
    binary = folder.name == next(iter(files.versions))
    read = _read_binary if binary else _read_pickled
    try:
        parts = {name: read(folder, name, files) for name in (*files.train_files, files.test_file)}
        names = _class_names(folder / files.names_files[not binary], files)
    except FileNotFoundError as error:
        raise damaged(folder, f"{Path(error.filename).name} is missing") from None

    # CIFAR-10's files are of one length, which shows a cut at the end of a record too.
    lengths = {name: len(labels) for name, (_, labels) in parts.items()}
    shortest = min(files.train_files, key=lengths.__getitem__)
    if lengths[shortest] < max(lengths[name] for name in files.train_files):
        raise damaged(folder / (shortest + ".bin" * binary), "it is shorter than the others")

    def split(*files: str) -> Split:
        pixels, labels = map(np.concatenate, zip(*(parts[name] for name in files), strict=True))
        images = pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return Split.of(np.ascontiguousarray(images), labels)

    return Dataset(names, train=split(*files.train_files), test=split(files.test_file))


def _read_binary(folder: Path, name: str, files: CifarFiles) -> tuple[np.ndarray, np.ndarray]:
    path = folder / f"{name}.bin"
    content, record = np.fromfile(path, np.uint8), files.label_bytes + _PIXELS
    if content.size == 0 or content.size % record:
        raise damaged(path, f"{content.size:,} bytes are no whole number of {record}-byte records")
    records = content.reshape(-1, record)
    labels = records[:, files.label_bytes - 1]
    return records[:, files.label_bytes :], _checked(labels, path, files)


def _read_pickled(folder: Path, name: str, files: CifarFiles) -> tuple[np.ndarray, np.ndarray]:
    path = folder / name
    pixels, labels = map(np.asarray, _unpickle(path, "data", f"{files.key_prefix}labels"))
    if pixels.dtype != np.uint8 or pixels.shape != (len(labels), _PIXELS):
        raise damaged(path, f"it has {len(labels)} labels for pixels of shape {pixels.shape}")
    return pixels, _checked(labels, path, files)


def _class_names(path: Path, files: CifarFiles) -> tuple[str, ...]:
    if path.suffix == ".txt":
        names = path.read_text(encoding="utf-8-sig", errors="replace").split()
    else:
        (names,) = _unpickle(path, f"{files.key_prefix}label_names")
    if len(names) != files.classes:
        raise damaged(path, f"it names {len(names)} classes, not {files.classes}")
    return tuple(names)


def _checked(labels: np.ndarray, path: Path, files: CifarFiles) -> np.ndarray:
    if np.any((labels < 0) | (labels >= files.classes)):
        raise damaged(path, f"it has labels outside 0 to {files.classes - 1}")
    return labels


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and plain containers, and runs nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("ndarray", "dtype"):
            return getattr(np, name)
        if module.split(".")[0] == "numpy" and name == "_reconstruct":
            return np.empty(0).__reduce__()[0]
        if (module, name) == ("numpy._core.numeric", "_frombuffer"):
            return super().find_class(module, name)
        if (module, name) == ("_codecs", "encode"):  # How protocol 2 spells bytes.
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def _unpickle(path: Path, *keys: str) -> list[Any]:
    with path.open("rb") as file:
        try:
            content = _ArrayUnpickler(file, encoding="latin-1").load()
            content = {
                key.decode() if isinstance(key, bytes) else key: value
                for key, value in content.items()
            }
            return [content[key] for key in keys]
        except Exception as error:  # A damaged pickle can raise almost anything.
            raise damaged(path, f"{type(error).__name__}: {error}") from None
