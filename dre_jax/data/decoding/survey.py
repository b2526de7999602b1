"""What a reader is asked for, and how the images decide the rest: size, channels and range."""

import collections
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, TypeAlias

import numpy as np

from dre_jax import terminal
from dre_jax.config.schema import DataConfig
from dre_jax.data.cache import data_dir
from dre_jax.data.decoding import images
from dre_jax.data.decoding.formats import Header
from dre_jax.data.decoding.images import AnyImage, ImageForm, try_each
from dre_jax.data.targets import Target
from dre_jax.errors import abbreviated

Shape = tuple[int, ...]

# Larger images are scaled down by default for the small networks that train from scratch.
LARGEST_DEFAULT_SIDE = 96
SHAPE_SAMPLE = 256
Images: TypeAlias = Sequence[AnyImage] | np.ndarray

_LOOKED_AT_SIDE = 256
_GREY_TOLERANCE = 2  # Levels between channels, which lossy formats may add.
_LEAST_KEPT = 0.7  # A square keeps three quarters of an ordinary photo.
_BULK = (0.001, 0.999)


@dataclass(frozen=True)
class ReadOptions:
    config: DataConfig = DataConfig()
    seed: int = 0
    # Set when a trained model is evaluated: only one split is read, at this shape.
    model_shape: Shape | None = None
    spares_test: bool = False  # That split is then the test split only if there is no other.
    targets: Sequence[Target] = ()  # That model's.
    srgb: bool = True  # As in `ImageForm`.

    @property
    def root(self) -> Path:
        return data_dir(self.config.dir)

    def form(self, shape: Shape) -> ImageForm:
        config = self.config
        levels = config.pixel_range if isinstance(config.pixel_range, tuple) else None
        return ImageForm(
            shape,
            config.resample or "bilinear",
            levels,
            config.stretch,
            self.srgb,
        )

    def wanted(self, splits: Collection[str]) -> list[str]:
        """Which of a source's splits to read, the training split first."""
        present = [name for name in ("train", "val", "test") if name in splits]
        if self.spares_test:
            present = [name for name in present if name != "test"] or present
        return present[-1:] if self.model_shape else present

    def shape(self, sample: Callable[[], Sequence[Shape]]) -> Shape:
        """The (H, W, C) to store images at, given some of their own shapes."""
        if self.model_shape:
            return self.model_shape
        shapes = sample() or [(LARGEST_DEFAULT_SIDE, LARGEST_DEFAULT_SIDE, 3)]
        channels = self.config.channels or (3 if any(c >= 3 for _, _, c in shapes) else 1)
        if self.config.image_size:
            return (
                self.config.image_size,
                self.config.image_width or self.config.image_size,
                channels,
            )
        ((usual, count),) = Counter(shape[:2] for shape in shapes).most_common(1)
        if 2 * count > len(shapes) and max(usual) <= LARGEST_DEFAULT_SIDE:
            return *usual, channels
        side = min(int(median(min(shape[:2]) for shape in shapes)), LARGEST_DEFAULT_SIDE)
        return side, side, channels


def spread(count: int) -> range:
    """Evenly spaced indices, for looking at the shapes of a few of ``count`` images."""
    return range(0, count, max(1, count // SHAPE_SAMPLE))


def sample_headers(sources: Images) -> list[Header]:
    return [
        header for header in try_each(images.header, _sample(sources)) if type(header) is Header
    ]


def usual_shape(sources: Images) -> tuple[int, float]:
    """The median shorter side, and the median width over height."""
    shapes = [(min(h.height, h.width), h.width / h.height) for h in sample_headers(sources)]
    side, ratio = np.median(shapes or [(0, 1)], axis=0)
    return int(side), float(ratio)


def form_for(
    sources: Images, labels: Sequence[Any] | np.ndarray, reading: ReadOptions
) -> ImageForm:
    if reading.model_shape:
        return reading.form(reading.model_shape)
    config = reading.config
    headers = sample_headers(sources)
    # Three means are those of a run that has begun in colour, or the user's wish for it.
    is_open = not config.channels and all(
        len(given or ()) < 3 for given in (config.mean, config.std)
    )
    if is_open and any(each.channels == 3 for each in headers) and _look_grey(_sample(sources)):
        headers = [each._replace(channels=1) for each in headers]
    if any(each.has_frames for each in headers):
        terminal.say("Note: some files are animated or have several pages. Only the first is read.")
    form = reading.form(reading.shape(lambda: [each[:3] for each in headers]))
    if not form.stretch:
        _note_cropping(sources, labels, form)
    if config.pixel_range is None and 2 * sum(each.is_deep for each in headers) > len(headers):
        return form._replace(pixel_range=_measured_range(sources))
    return form


def _sample(sources: Images) -> list[AnyImage]:
    return [sources[index] for index in spread(len(sources))]


def _look_grey(sample: list[AnyImage]) -> bool:
    def has_colour(source: AnyImage) -> bool:
        content = images.picture(source, _LOOKED_AT_SIDE).content
        values = content if isinstance(content, np.ndarray) else np.asarray(content.convert("RGB"))
        tolerance = _GREY_TOLERANCE if values.dtype == np.uint8 else 0
        return bool(np.ptp(images.colours(values), axis=-1).max() > tolerance)

    # The first image nearly always settles it.
    return not any(True in try_each(has_colour, part) for part in (sample[:1], sample[1:]))


def _note_cropping(sources: Images, labels: Sequence[Any] | np.ndarray, form: ImageForm) -> None:
    """By class, since a rare one may be the only one that is long."""
    by_class = collections.defaultdict(list)
    for row, label in enumerate(labels):
        by_class[label].append(row)
    most = max(3, SHAPE_SAMPLE // len(by_class))
    lost = {}
    for label, rows in list(by_class.items())[:SHAPE_SAMPLE]:
        headers = sample_headers([sources[row] for row in rows[:: -(-len(rows) // most)]])
        ratios = np.array([h.width / h.height for h in headers]) * form.shape[0] / form.shape[1]
        if headers and (kept := np.minimum(ratios, 1 / ratios).mean()) < _LEAST_KEPT:
            lost[label] = 1 - kept
    if lost:
        which = "" if len(lost) == len(by_class) else f" of {abbreviated(lost, 5)}"
        terminal.say(
            "Note: images are cropped to their middle, which cuts off "
            f"{np.mean([*lost.values()]):.0%} of a picture{which} on average. To use all of it, "
            "set --config.data.stretch=true."
        )


def _measured_range(sources: Images) -> tuple[float, float] | None:
    """None if the values fill half of their type's range, which is then used as it is."""

    def levels(source: AnyImage) -> Any:
        content = images.picture(source, _LOOKED_AT_SIDE).content
        if not isinstance(content, np.ndarray) or content.dtype == np.uint8:
            return None
        values = images.colours(content).astype(np.float32)
        if not np.isfinite(values).all():
            return None
        return np.r_[np.quantile(values, (0, *_BULK, 1)), images.full_scale(content)]

    terminal.say(f"Measuring the range of values in {len(sources):,} images of over 8 bits")
    quantiles = [row for row in try_each(levels, sources) if isinstance(row, np.ndarray)]
    if not quantiles:
        return None
    least, low = np.min(quantiles, axis=0)[:2]
    high, most, top = np.max(quantiles, axis=0)[2:]
    # A few hot or dead pixels must not squeeze all others into one level.
    width = high - low
    if width:
        least = max(least, low - width)
        most = min(most, high + width)
    if least == most or (least >= 0 and most <= top <= 2 * (most - least)):
        return None
    terminal.say(f"Values from {least:g} to {most:g} become black to white (data.pixel_range)")
    return float(least), float(most)
