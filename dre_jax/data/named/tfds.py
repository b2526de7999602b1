"""Any image classification set of TensorFlow Datasets."""

import contextlib
import importlib.util
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dre_jax.data.cache import writable
from dre_jax.data.dataset import Dataset, Split
from dre_jax.data.decoding.files import Job, decoded
from dre_jax.data.decoding.images import read_image
from dre_jax.data.decoding.survey import SHAPE_SAMPLE, ReadOptions
from dre_jax.data.named.download import damaged
from dre_jax.data.targets import SPLIT_NAMES
from dre_jax.errors import UserError

PREFIX = "tfds:"
_INSTALL = "pip install tensorflow-datasets importlib-resources"


def prepared_folder(root: Path, name: str) -> Path | None:
    """The newest prepared version of ``name``, which may be set, set/config or set:version."""
    name, _, version = name.partition(":")
    for folder in (root / name, writable(root) / name):
        versions = list(folder.glob(f"{version or '[0-9]*'}/dataset_info.json"))
        versions = [
            info.parent for info in versions if info.parent.name.replace(".", "").isdecimal()
        ]
        if versions:
            return max(versions, key=lambda path: list(map(int, path.name.split("."))))
    return None


def read_tfds(name: str, reading: ReadOptions) -> Dataset:
    folder = prepared_folder(reading.root, name) or _prepare(name, reading.root)
    return read_prepared(folder, reading)


def read_prepared(folder: Path, reading: ReadOptions) -> Dataset:
    tfds = _import_tfds()
    try:
        builder = tfds.builder_from_directory(folder)
    except Exception as error:  # TFDS raises many kinds.
        raise damaged(folder, _first_line(error)) from None
    image_key, label_key = _keys(builder.info, tfds)
    names = {SPLIT_NAMES[name]: name for name in builder.info.splits if name in SPLIT_NAMES}
    if not names:
        raise UserError(
            f"{folder} has no train, validation or test split: {list(builder.info.splits)}"
        )
    # Some sets publish a test split without labels.
    labelled = {
        split: name
        for split, name in names.items()
        if next(_examples(builder, name))[label_key] >= 0
    }
    wanted = reading.wanted(labelled)

    def sample() -> list[tuple[int, ...]]:
        examples = zip(range(SHAPE_SAMPLE), _examples(builder, labelled[wanted[0]]), strict=False)
        return [np.atleast_3d(example[image_key]).shape for _, example in examples]

    form = reading.form(reading.shape(sample))

    def read(example: dict[str, Any]) -> tuple[np.ndarray, int]:
        return read_image(np.atleast_3d(example[image_key]), form), int(example[label_key])

    def split(name: str) -> Split:
        files = sorted(folder.iterdir())
        stamp = hash(tuple((path.stat().st_size, path.stat().st_mtime_ns) for path in files))
        stamps = ((stamp, row) for row in range(builder.info.splits[name].num_examples))
        job = Job(f"{folder} ({name})", stamps, _examples(builder, name), read)
        store, rows, _ = decoded(job, form, reading.root)
        split = Split.of(store["pixels"], store["label"]).take(rows[rows >= 0])
        return split.take(split.labels >= 0)

    class_names = tuple(builder.info.features[label_key].names)
    return Dataset.of(class_names, {name: split(labelled[name]) for name in wanted})


def _import_tfds() -> Any:
    if importlib.util.find_spec("tensorflow_datasets") is None:
        raise UserError(f"Reading a TFDS data set needs the tfds extra: {_INSTALL}.")
    if importlib.util.find_spec("tensorflow") is not None:
        import tensorflow

        # It would take the GPU's memory from JAX. It refuses if the user has started it already.
        with contextlib.suppress(RuntimeError):
            tensorflow.config.set_visible_devices([], "GPU")
    import tensorflow_datasets

    return tensorflow_datasets


def _prepare(name: str, root: Path) -> Path:
    tfds = _import_tfds()
    try:
        builder = tfds.builder(name, data_dir=writable(root))
        if not builder.is_prepared():
            # TFDS installs the reader of its faster format only on Linux.
            has_reader = importlib.util.find_spec("array_record") is not None
            builder.download_and_prepare(file_format="array_record" if has_reader else "tfrecord")
    except ImportError as error:
        raise UserError(
            f"Preparing {PREFIX}{name} needs {error.name or 'TensorFlow'}: {_INSTALL} tensorflow."
        ) from None
    except Exception as error:  # An unknown name, no network, a manual download, and more.
        raise UserError(
            f"TFDS could not prepare {name!r}: {_first_line(error)} If this machine is offline, "
            f"prepare it elsewhere and copy its folder into {root}."
        ) from error
    return Path(builder.data_dir)


def _keys(info: Any, tfds: Any) -> Sequence[str]:
    keys: list[str] = []
    for kind in (tfds.features.Image, tfds.features.ClassLabel):
        found = [key for key, feature in info.features.items() if isinstance(feature, kind)]
        found = [key for key in found if key in (info.supervised_keys or ())] or found
        if len(found) != 1 or (not keys and info.features[found[0]].np_dtype != np.uint8):
            raise UserError(
                f"{PREFIX}{info.name} is not a set of 8-bit images with one class each. Its "
                f"features are: {', '.join(info.features.keys())}."
            )
        keys += found
    return keys


def _examples(builder: Any, split: str) -> Iterator[dict[str, Any]]:
    file_format = builder.info.file_format
    read = 0
    if file_format is None or file_format.value == "tfrecord":
        paths = builder.info.splits[split].filepaths
        records = (record for path in paths for record in _tfrecords(Path(path)))
        examples = map(builder.info.features.deserialize_example_np, records)
    else:
        examples = builder.as_data_source(split)
    try:
        for example in examples:
            read += 1
            yield example
    except Exception as error:
        raise damaged(Path(builder.data_dir), _first_line(error)) from None
    if read != builder.info.splits[split].num_examples:
        raise damaged(Path(builder.data_dir), f"its {split} split ends after {read:,} examples")


def _tfrecords(path: Path) -> Iterator[bytes]:
    # TFDS reads this format only through TensorFlow. A record is its length, a checksum, its
    # bytes and another checksum.
    with path.open("rb") as file:
        while header := file.read(12):
            yield file.read(struct.unpack("<QI", header)[0] + 4)[:-4]


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".") + "."
