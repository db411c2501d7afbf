"""What `paceline tune` may change in a chip's entry, besides attention. A new kernel's tiles are one more line."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from paceline.device.tiles import Tile
from paceline.hardware.tuner.problems import Problem, delta_nets, experts, latent_attentions, products
from paceline.hardware.tuner.specimen import Specimen
from paceline.worker.model import Model

Source = Callable[[Specimen, Model], Iterable[Problem]]

_MOST_PLAIN_TOKENS = 256


class Knob(NamedTuple):
    field: str  # of `Chip`: a tile, tiles by size or by name, or a number of tokens
    sources: Sequence[Source]  # of their problems, those on which an entry has no effect are left out
    sizes: tuple[int, int]  # the least and the most tokens, or rows of a tile
    columns: tuple[int, int] = (16, 512)  # likewise of a tile; matrix instructions need 16
    given: Mapping[str, int] = {}  # what else is set while it is measured

    def candidates(self, present: Tile | int) -> list[Tile | int]:
        """The present setting first. For a tile, the others differ from it by one step in one respect."""
        if isinstance(present, int):
            powers = (2**power for power in range(self.sizes[1].bit_length()))
            return [present, *(each for each in powers if each >= self.sizes[0] and each != present)]
        steps = {
            "rows": _within(self.sizes, present.rows // 2, present.rows * 2),
            "columns": _within(self.columns, present.columns // 2, present.columns * 2),
            "num_warps": _within((1, 16), present.num_warps // 2, present.num_warps * 2),
            "num_stages": _within((1, 4), present.num_stages - 1, present.num_stages + 1),
        }
        return [present, *(present._replace(**{name: each}) for name, values in steps.items() for each in values)]


def _within(limits: tuple[int, int], *values: int) -> list[int]:
    return [value for value in values if limits[0] <= value <= limits[1]]


# In the order of their worth, since time may run out.
KNOBS = (
    Knob("vector_tiles", [products], (2, 32), columns=(512, 8192)),
    Knob("narrow_vector_tiles", [products], (2, 32), columns=(512, 8192)),
    Knob("packed_tiles", [products, experts], (16, 256), columns=(32, 1024)),
    Knob("packed_expert_tiles", [experts], (16, 256), columns=(32, 1024)),
    Knob("most_packed_tokens", [products], (16, 1024)),
    Knob("expert_tiles", [experts], (16, 256)),
    Knob("product_tiles", [products], (16, 256), given={"most_plain_tokens": _MOST_PLAIN_TOKENS}),
    Knob("most_plain_tokens", [products], (1, _MOST_PLAIN_TOKENS)),
    Knob("latent_tiles", [latent_attentions], (16, 128), columns=(16, 128)),
    Knob("expanded_tiles", [latent_attentions], (16, 256), columns=(16, 128)),
    Knob("index_tile", [latent_attentions], (1, 1), columns=(16, 256)),
    Knob("delta_tiles", [delta_nets], (8, 128), columns=(16, 64)),  # a longer chunk's solver loses precision
)
