"""The pretrained network's features of image files. A later run reuses the trunk's part."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dre_jax import terminal, xla
from dre_jax.config.fields import updated
from dre_jax.config.loading import given_fields, read_config
from dre_jax.data.cache import Cache, key_of
from dre_jax.data.dataset import Split, TrainingData
from dre_jax.data.decoding.files import stamp
from dre_jax.data.decoding.images import read_image, try_each
from dre_jax.data.decoding.survey import usual_shape
from dre_jax.data.request import Request
from dre_jax.data.storage import data_dir, writable
from dre_jax.data.transforms.preprocess import Preprocessing
from dre_jax.errors import UserError
from dre_jax.models.pretrained.backbone import configured, load_network
from dre_jax.models.pretrained.family import HEAD
from dre_jax.runs.planning.photos import network_fields, picture_fields
from dre_jax.training.encoding import encoded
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
        # What a run must be told, to read the photos in the same way.
        self.fields = picture_fields(config, usual_shape(paths)[1]) | dict(fields)
        config = updated(config, self.fields)
        self._config, self._paths = updated(config, network_fields(config, fields)), paths
        model, data = self._config.model, self._config.data
        self._form = (request := Request(data)).form(request.shape(list))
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
        folder, row = (
            writable(data_dir(self._config.data.dir)) / "features",
            (np.float16, self.width),
        )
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
        paths, features = (
            [self._paths[at] for at in places[new]],
            np.full((len(new), self.width), np.nan),
        )
        outcomes = try_each(lambda path: read_image(path, self._form), paths)
        if images := [each for each in outcomes if not isinstance(each, str)]:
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
