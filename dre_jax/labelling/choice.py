"""`label_next`: the page's choice of photos, for notebooks."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dre_jax import terminal
from dre_jax.config.loading import ConfigLike, given_fields
from dre_jax.data.labels import class_order
from dre_jax.data.listing.csv_files import listed_images
from dre_jax.data.listing.folders import image_files
from dre_jax.errors import UserError
from dre_jax.files import PathLike
from dre_jax.labelling.features import Extractor
from dre_jax.labelling.learner import Learner, most_useful, normalised


def label_next(
    unlabelled: PathLike | Iterable[PathLike],
    labelled: Mapping[Any, Any] | None = None,
    count: int = 10,
    config: ConfigLike = None,
) -> list[str]:
    """The paths of the photos whose labels would teach most.

    They are harder than the rest, so test and calibrate on others that are drawn at random.

    Args:
        unlabelled: A folder, a table, or the photos' paths. Labelled ones are passed over.
        labelled: Each labelled photo's class by its path, or a list of its labels.
        count: How many to give, at most.
        config: As in `fit`, for another network or image size.
    """
    if not isinstance(count, int) or count < 1:
        raise UserError(f"count must be a whole number, 1 or more; got {count!r}.")
    known = {os.path.realpath(path): label for path, label in (labelled or {}).items()}
    paths = [*known, *(p for p in _paths(unlabelled) if os.path.realpath(p) not in known)]
    if absent := [path for path in paths if not Path(path).is_file()]:
        raise UserError(f"There is no file {absent[0]}.")
    extractor, done = Extractor([*map(os.path.realpath, paths)], given_fields(config)), 0
    features = np.zeros((len(paths), extractor.width), np.float32)
    with terminal.progress("Features", len(paths)) as advance:
        for places, block in extractor.blocks(np.arange(len(paths))):
            features[places] = block
            advance(done := done + len(places))
    is_read = np.isfinite(features.sum(axis=1))
    if not is_read.all():
        terminal.say(f"Note: {np.sum(~is_read):,} files cannot be read, and are left out.")
    features[is_read] = normalised(features[is_read])
    rows, points = np.flatnonzero(is_read[: len(known)]), np.nan_to_num(features)
    labels = [each if isinstance(each, list | tuple | set) else [each] for each in known.values()]
    learner = fitted(points, rows, [[*map(str, labels[row])] for row in rows])[0]
    is_open = is_read & (np.arange(len(paths)) >= len(known))
    return [paths[row] for row in most_useful(points, rows, is_open, learner, count)]


def fitted(
    points: np.ndarray, rows: np.ndarray, labels: list[list[str]]
) -> tuple[Learner | None, tuple[str, ...]]:
    """With the classes. There is no learner before there are two."""
    classes = class_order(name for each in labels for name in each)
    if len(classes) < 2:
        return None, classes
    marks = np.array([[name in each for name in classes] for each in labels], np.float32)
    return Learner.fit(points, rows, marks, any(len(each) != 1 for each in labels)), classes


def _paths(source: PathLike | Iterable[PathLike]) -> list[str]:
    if not isinstance(source, str | os.PathLike):
        return list(dict.fromkeys(str(each) for each in source))
    path = Path(source).expanduser()
    return list(image_files(path)) if path.is_dir() else listed_images(path)
