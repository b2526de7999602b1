"""How the engine lays out activations and instructions.

An activation is one flat plane a channel. A zero follows each row and a row of zeros each plane,
so a 3 x 3 convolution's weight is one multiply-add of a shifted plane, with no edge cases.
"""

import math
from typing import NamedTuple

LANES = 8
TILE_VECTORS = (1, 3, 6, 9, 12)  # A tile's sums must fit in 16 vector registers.
_CACHE_LINE = 16

# An instruction is a row of integers: its kind, its source and target Tensor, then its own fields.
LINEAR, GATHER, MAX_POOL, MEAN = range(4)


class Plane(NamedTuple):
    height: int
    width: int

    @property
    def pitch(self) -> int:
        return self.width + 1

    @property
    def vectors(self) -> int:
        """The size of the tile that covers the plane with the least work."""
        return min(TILE_VECTORS, key=lambda vectors: self._tiles(vectors) * (vectors + 2))

    @property
    def tiles(self) -> int:
        return self._tiles(self.vectors)

    @property
    def size(self) -> int:
        least = max(self.tiles * self.vectors * LANES, (self.height + 1) * self.pitch + 1)
        return _CACHE_LINE * math.ceil(least / _CACHE_LINE)

    def _tiles(self, vectors: int) -> int:
        return math.ceil(self.height * self.pitch / (vectors * LANES))


class Tensor(NamedTuple):
    """An activation's place in the workspace, as the kernels read it."""

    start: int
    channels: int
    height: int
    width: int
    size: int  # Of one plane.

    @property
    def plane(self) -> Plane:
        return Plane(self.height, self.width)
