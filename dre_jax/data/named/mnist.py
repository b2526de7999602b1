"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Xiao et al. 2017), as IDX files."""

import gzip
import math
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dre_jax.data.dataset import Dataset, Split
from dre_jax.data.named.download import Remote, damaged, fetch, find

_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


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


def places(files: MnistFiles, name: str = _FILES[0]) -> list[str]:
    return [f"{folder}/{name}{suffix}" for folder in files.folders for suffix in ("", ".gz")]


def read_mnist(files: MnistFiles, root: Path) -> Dataset:
    # data.dir may be the set's own folder.
    subfolder = next((folder for folder in files.folders if root.match(folder)), None)
    if subfolder and any(root.glob(_FILES[0] + "*")):
        root = root.parents[subfolder.count("/")]
    paths = [
        find(root, places(files, name))
        or fetch(root, Remote(f"{files.site}{name}.gz", f"sha256:{digest}"), files.folders[0])
        for name, digest in zip(_FILES, files.sha256, strict=True)
    ]
    return Dataset(files.class_names, train=_split(*paths[:2]), test=_split(*paths[2:]))


def _split(images_path: Path, labels_path: Path) -> Split:
    images, labels = _read_idx(images_path, 3), _read_idx(labels_path, 1)
    if len(labels) != len(images) or labels.max() > 9:
        raise damaged(labels_path, f"its labels do not fit {images_path.name}")
    return Split.of(images[..., None], labels)


def _read_idx(path: Path, ndim: int) -> np.ndarray:
    content, start = path.read_bytes(), 4 + 4 * ndim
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
