"""What a reader is asked for."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from dre_jax.config.schema import DataConfig
from dre_jax.data.decoding.formats import DECODING
from dre_jax.data.decoding.images import Form
from dre_jax.data.storage import data_dir

Shape = tuple[int, ...]

# Larger images are scaled down by default for the small networks that train from scratch.
LARGEST_DEFAULT_SIDE = 96
SHAPE_SAMPLE = 256


@dataclass(frozen=True)
class Request:
    config: DataConfig = DataConfig()
    seed: int = 0
    # Set when a trained model is evaluated: only one split is read, at this shape.
    model_shape: Shape | None = None
    spares_test: bool = False  # That split is then the test split only if there is no other.

    @property
    def root(self) -> Path:
        return data_dir(self.config.dir)

    def form(self, shape: Shape) -> Form:
        config = self.config
        levels = config.pixel_range if isinstance(config.pixel_range, tuple) else None
        return Form(
            shape,
            config.resample or "bilinear",
            levels,
            config.stretch,
            config.decoding or DECODING,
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
