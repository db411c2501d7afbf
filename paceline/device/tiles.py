"""How a kernel's work is cut into programs. The values are in the table of chips."""

from collections.abc import Mapping
from typing import NamedTuple


class Tile(NamedTuple):
    """A program's share of a matrix, and its launch options. In attention: queries by keys."""

    rows: int
    columns: int
    num_warps: int
    num_stages: int
    waves_per_eu: int = 0  # AMD only; 0 leaves it to the compiler

    @property
    def slices(self) -> int:
        """In a product, each warp takes a slice of the columns if the rows do not go round."""
        return self.num_warps if self.rows < 16 * self.num_warps <= self.columns // 4 else 1


class Tiling(NamedTuple):
    """Of a product of several tokens with a matrix."""

    tokens: int  # that one program takes
    tile: Tile  # of the weights, at 16 bits
    tall: bool = True  # the weights are the left operand, of which matrix instructions want many rows
    splits: int = 1  # the inputs are cut into this many runs, each with programs of its own


Tiles = Mapping[int, Tile]  # by the largest size that each is meant for


def ceil_div(size: int, unit: int) -> int:
    """This and the next are for launches, on whose path Triton's own versions cost ten times as much."""
    return -(-size // unit)


def power_of_2(size: int) -> int:
    """The smallest that is at least `size`."""
    return 1 << (size - 1).bit_length()


def tile_for(tiles: Tiles, size: float) -> Tile:
    """The last tile also serves all larger sizes."""
    return tiles[limit_for(tiles, size)]


def limit_for(tiles: Tiles, size: float) -> int:
    return min((limit for limit in tiles if limit >= size), default=max(tiles))
