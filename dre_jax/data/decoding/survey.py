"""Looking at the training images to choose their form: size, channels and range of values."""

import collections
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from dre_jax import terminal
from dre_jax.data.decoding import images
from dre_jax.data.decoding.formats import Header
from dre_jax.data.decoding.images import AnyImage, Form, try_each
from dre_jax.data.request import SHAPE_SAMPLE, Request, spread
from dre_jax.errors import abbreviated

Images: TypeAlias = Sequence[AnyImage] | np.ndarray

_LOOKED_AT_SIDE = 256
_GREY_TOLERANCE = 2  # Levels between channels, which lossy formats may add.
_LEAST_KEPT = 0.7  # A square keeps three quarters of an ordinary photo.
_BULK = (0.001, 0.999)


def sample_headers(sources: Images) -> list[Header]:
    return [
        header for header in try_each(images.header, _sample(sources)) if type(header) is Header
    ]


def usual_shape(sources: Images) -> tuple[int, float]:
    """The median shorter side, and the median width over height."""
    shapes = [(min(h.height, h.width), h.width / h.height) for h in sample_headers(sources)]
    side, ratio = np.median(shapes or [(0, 1)], axis=0)
    return int(side), float(ratio)


def form_for(sources: Images, labels: Sequence[Any] | np.ndarray, request: Request) -> Form:
    if request.model_shape:
        return request.form(request.model_shape)
    config, headers = request.config, sample_headers(sources)
    # Three means are those of a run that has begun in colour, or the user's wish for it.
    is_open = not config.channels and all(
        len(given or ()) < 3 for given in (config.mean, config.std)
    )
    if is_open and any(each.channels == 3 for each in headers) and _look_grey(_sample(sources)):
        headers = [each._replace(channels=1) for each in headers]
    form = request.form(request.shape(lambda: [each[:3] for each in headers]))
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


def _note_cropping(sources: Images, labels: Sequence[Any] | np.ndarray, form: Form) -> None:
    """By class, since a rare one may be the only one that is long."""
    by_class = collections.defaultdict(list)
    for row, label in enumerate(labels):
        by_class[label].append(row)
    most, lost = max(3, SHAPE_SAMPLE // len(by_class)), {}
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
    if not (quantiles := [row for row in try_each(levels, sources) if isinstance(row, np.ndarray)]):
        return None
    (least, low), (high, most, top) = np.min(quantiles, axis=0)[:2], np.max(quantiles, axis=0)[2:]
    # A few hot or dead pixels must not squeeze all others into one level.
    if width := high - low:
        least, most = max(least, low - width), min(most, high + width)
    if least == most or (least >= 0 and most <= top <= 2 * (most - least)):
        return None
    terminal.say(f"Values from {least:g} to {most:g} become black to white (data.pixel_range)")
    return float(least), float(most)
