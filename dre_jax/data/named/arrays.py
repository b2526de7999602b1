"""Public sets that come as arrays: CIFAR, MNIST, SVHN and scikit-learn's digits."""

import gzip
import math
import pickle
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.io

from dre_jax.data.dataset import Dataset, Split
from dre_jax.data.decoding.survey import ReadOptions
from dre_jax.data.named.download import Remote, damaged, fetch, find, unpacked

_TORONTO = "https://www.cs.toronto.edu/~kriz/"
_PIXELS = 3 * 32 * 32
_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_STANFORD = "http://ufldl.stanford.edu/housenumbers/"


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
            _TORONTO + "cifar-10-binary.tar.gz",
            "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        ),
        "cifar-10-batches-py": Remote(
            _TORONTO + "cifar-10-python.tar.gz", "md5:c58f30108f718f92721af3b95e74349a"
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
            _TORONTO + "cifar-100-binary.tar.gz",
            "sha256:58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        ),
        "cifar-100-python": Remote(
            _TORONTO + "cifar-100-python.tar.gz", "md5:eb9058c3a382ffc7106e4002c42a8d85"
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
    content = np.fromfile(path, np.uint8)
    record = files.label_bytes + _PIXELS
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


class MnistFiles(NamedTuple):
    # Both sets use the same file names, so only the folder tells them apart. Ours is the first.
    folders: tuple[str, ...]
    site: str
    sha256: tuple[str, ...]
    class_names: tuple[str, ...]


MNIST = MnistFiles(
    ("mnist", "MNIST/raw", "MNIST"),
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
    (
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
    tuple("0123456789"),
)
FASHION_MNIST = MnistFiles(
    ("fashion_mnist", "FashionMNIST/raw", "fashion-mnist"),
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    (
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    ),
    (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
)


def mnist_places(files: MnistFiles, name: str = _FILES[0]) -> list[str]:
    return [f"{folder}/{name}{suffix}" for folder in files.folders for suffix in ("", ".gz")]


def read_mnist(files: MnistFiles, root: Path) -> Dataset:
    # data.dir may be the set's own folder.
    subfolder = next((folder for folder in files.folders if root.match(folder)), None)
    if subfolder and any(root.glob(_FILES[0] + "*")):
        root = root.parents[subfolder.count("/")]
    paths = [
        find(root, mnist_places(files, name))
        or fetch(root, Remote(f"{files.site}{name}.gz", f"sha256:{digest}"), files.folders[0])
        for name, digest in zip(_FILES, files.sha256, strict=True)
    ]
    return Dataset(files.class_names, train=_split(*paths[:2]), test=_split(*paths[2:]))


def _split(images_path: Path, labels_path: Path) -> Split:
    images = _read_idx(images_path, 3)
    labels = _read_idx(labels_path, 1)
    if len(labels) != len(images) or labels.max() > 9:
        raise damaged(labels_path, f"its labels do not fit {images_path.name}")
    return Split.of(images[..., None], labels)


def _read_idx(path: Path, ndim: int) -> np.ndarray:
    content = path.read_bytes()
    start = 4 + 4 * ndim
    if content.startswith(b"\x1f\x8b"):  # Browsers sometimes unpack a file and keep its name.
        try:
            content = gzip.decompress(content)
        except (EOFError, OSError, zlib.error) as error:
            raise damaged(path, str(error)) from None
    if len(content) <= start or content[:4] != bytes([0, 0, 8, ndim]):
        raise damaged(path, "it has no IDX header")
    shape = np.frombuffer(content, ">u4", ndim, offset=4).tolist()
    if len(content) - start != math.prod(shape):
        raise damaged(path, f"it has {len(content) - start:,} of {math.prod(shape):,} bytes")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


_REMOTES = {
    "train": Remote(
        _STANFORD + "train_32x32.mat",
        "sha256:435e94d69a87fde4fd4d7f3dd208dfc32cb6ae8af2240d066de1df7508d083b8",
    ),
    "test": Remote(
        _STANFORD + "test_32x32.mat",
        "sha256:cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b",
    ),
}


def svhn_places(split: str = "test") -> list[str]:
    return [folder + _REMOTES[split].name for folder in ("svhn/", "", "SVHN/", "svhn_cropped/")]


def read_svhn(reading: ReadOptions) -> Dataset:
    root = reading.root
    splits = {
        name: _read(find(root, svhn_places(name)) or fetch(root, _REMOTES[name], "svhn"))
        for name in reading.wanted(_REMOTES)
    }
    return Dataset.of(tuple("0123456789"), splits)


def _read(path: Path) -> Split:
    try:
        content = scipy.io.loadmat(path)
        images = np.moveaxis(content["X"], 3, 0)
        labels = content["y"].ravel()
    except Exception as error:  # SciPy raises many kinds on a damaged file.
        raise damaged(path, f"{type(error).__name__}: {error}") from None
    if images.shape != (len(labels), 32, 32, 3) or not np.isin(labels, range(11)).all():
        raise damaged(path, "its X and y are not SVHN's")
    # The files number the digit 0 as 10.
    return Split.of(np.ascontiguousarray(images, np.uint8), labels % 10)


def read_digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.round(digits.images * (255 / 16)).astype(np.uint8)[..., None]
    return Dataset(tuple(map(str, digits.target_names)), Split.of(images, digits.target))
