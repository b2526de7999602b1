"""The pretrained network's features of image files. A later run reuses the trunk's part."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dre_jax import terminal, xla
from dre_jax.apps.labelling.learner import fitted, most_useful, normalised
from dre_jax.config.fields import ConfigLike, given_fields, read_config, updated
from dre_jax.data.cache import Cache, data_dir, key_of, writable
from dre_jax.data.dataset import Split, TrainingData
from dre_jax.data.decoding.files import stamp
from dre_jax.data.decoding.images import read_image, try_each
from dre_jax.data.decoding.survey import ReadOptions, usual_shape
from dre_jax.data.listing.csv_files import listed_images
from dre_jax.data.listing.folders import image_files
from dre_jax.data.transforms.preprocess import Preprocessing
from dre_jax.errors import UserError
from dre_jax.files import PathLike
from dre_jax.models.pretrained.backbone import configured, load_network
from dre_jax.models.pretrained.family import HEAD
from dre_jax.runs.planning.resolve import network_fields
from dre_jax.training.batches import encoded
from dre_jax.training.heads import pretrained_features

MOST_PHOTOS = 100_000
_BLOCK = 32


class Extractor:
    def __init__(self, paths: Sequence[str], fields: Mapping[str, Any]) -> None:
        if not 0 < len(paths) <= MOST_PHOTOS:
            raise UserError(f"Labelling takes 1 to {MOST_PHOTOS:,} photos; got {len(paths):,}.")
        config = read_config(given_fields("photos") | dict(fields))
        if config.model.pretrained is None:
            raise UserError(
                "Labelling needs a pretrained network. Leave model.pretrained as it is."
            )
        chosen = network_fields(
            config, fields, None if config.data.image_size else usual_shape(paths)[1]
        )
        # What a run must be told, to read the photos in the same way.
        shape = ("data.image_size", "data.image_width", "data.stretch")
        self.fields = {name: chosen[name] for name in shape if name in chosen} | dict(fields)
        self._config = updated(
            config, chosen | dict(fields) | {"model.revision": chosen["model.revision"]}
        )
        self._paths = paths
        model = self._config.model
        data = self._config.data
        reading = ReadOptions(data)
        self._form = reading.form(reading.shape(list))
        assert data.mean
        assert data.std
        preprocess = Preprocessing(self._form.shape, data.mean, data.std, 0, *self._form[1:])
        self._network = load_network(configured(model), preprocess, 2)
        self.width = self._network.feature_width or len(
            self._network.shapes.params[f"{HEAD}/kernel"]
        )

    def blocks(self, order: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Places in the paths with their features, the cached ones first. NaN if unreadable."""
        assert self._network.trunk is not None
        folder = writable(data_dir(self._config.data.dir)) / "features"
        row = (np.float16, self.width)
        cache = Cache(folder, (self._network.trunk.identity, self._form), np.dtype(row), 1e9)
        keys = np.array([key_of(stamp(path)) for path in self._paths], np.uint64)
        store, rows = cache.rows(keys, lambda _: ())
        yield np.flatnonzero(rows >= 0), np.asarray(store[rows[rows >= 0]])
        missing = order[rows[order] < 0]
        for start in range(0, len(missing), _BLOCK):
            places = missing[start : start + _BLOCK]
            store, rows = cache.rows(keys[places], functools.partial(self._computed, places))
            yield places, np.asarray(store[rows])

    @xla.in_32_bits
    def _computed(self, places: np.ndarray, new: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        paths = [self._paths[at] for at in places[new]]
        features = np.full((len(new), self.width), np.nan)
        outcomes = try_each(lambda path: read_image(path, self._form), paths)
        images = [each for each in outcomes if not isinstance(each, str)]
        if images:
            split = Split.of(np.stack(images), np.zeros(len(images)))
            with terminal.silenced():
                inputs = encoded(
                    TrainingData((), train=split, test=split.take(slice(0))),
                    self._network,
                    self._config.data,
                )
                is_read = [not isinstance(each, str) for each in outcomes]
                features[is_read] = pretrained_features(self._network, inputs.train)
        return [(new, features)]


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
    absent = [path for path in paths if not Path(path).is_file()]
    if absent:
        raise UserError(f"There is no file {absent[0]}.")
    extractor = Extractor([*map(os.path.realpath, paths)], given_fields(config))
    features = np.zeros((len(paths), extractor.width), np.float32)
    blocks = extractor.blocks(np.arange(len(paths)))
    for places, block in terminal.tracked("Features", blocks, len(paths), lambda b: len(b[0])):
        features[places] = block
    is_read = np.isfinite(features.sum(axis=1))
    if not is_read.all():
        terminal.say(f"Note: {np.sum(~is_read):,} files cannot be read, and are left out.")
    features[is_read] = normalised(features[is_read])
    rows = np.flatnonzero(is_read[: len(known)])
    points = np.nan_to_num(features)
    labels = [each if isinstance(each, list | tuple | set) else [each] for each in known.values()]
    learner = fitted(points, rows, [[*map(str, labels[row])] for row in rows])[0]
    is_open = is_read & (np.arange(len(paths)) >= len(known))
    return [paths[row] for row in most_useful(points, rows, is_open, learner, count)]


def _paths(source: PathLike | Iterable[PathLike]) -> list[str]:
    if not isinstance(source, str | os.PathLike):
        return list(dict.fromkeys(str(each) for each in source))
    path = Path(source).expanduser()
    return list(image_files(path)) if path.is_dir() else listed_images(path)
