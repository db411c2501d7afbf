"""A range of a model's layers on one rank."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor
from tqdm import tqdm

from paceline.attention.batch import INERT, Batch
from paceline.worker.layers.embedding import Embedding
from paceline.worker.layers.head import Head
from paceline.worker.layers.part import Mixer
from paceline.worker.layers.sublayer import Sublayer
from paceline.worker.rank import Rank


class Model:
    """It has the embedding if its range begins with the first layer, and the head if it ends with the last."""

    def __init__(self, rank: Rank, layers: range | None = None) -> None:
        specs = rank.spec.layers
        self.layers = layers = range(len(specs)) if layers is None else layers
        self.embedding = Embedding(rank) if layers.start == 0 else None
        progress = tqdm(layers, "Loading", unit="layer", delay=1, disable=rank.collectives.world_rank > 0 or None)
        self.sublayers = [Sublayer(spec, rank) for index in progress for spec in specs[index] if spec]
        self.head = Head(rank, self.embedding) if layers.stop == len(specs) else None
        self.mixers = [each.part for each in self.sublayers if isinstance(each.part, Mixer)]
        self.cores = list(dict.fromkeys(mixer.core for mixer in self.mixers))
        self.adapters = rank.adapters
        self.spec = rank.spec
        self._taps: defaultdict[Sublayer, list[Tensor]] = defaultdict(list)

    def tap(self, layer: int, out: Tensor) -> None:
        """From now on, each forward pass leaves that layer's inputs in the first rows of `out`."""
        index = sum(bool(each) for earlier in self.spec.layers[self.layers.start : layer] for each in earlier)
        self._taps[self.sublayers[index]].append(out)

    def forward(self, batch: Batch, hidden: Tensor, wanted: Tensor | None = None, only: Sequence[int] = ()) -> None:
        """Fills the caches, and takes `hidden`, [tokens, hidden_size], through the layers.

        If only the samples' tokens are `wanted`, the others leave as soon as the model's last cache has them. A warm-up
        may ask for `only` some of the sublayers.
        """
        wanted = wanted if self.head and self.mixers else None
        for core in self.cores:
            core.begin_step(batch)
        if self.adapters:
            self.adapters.begin_step(batch.tokens.slots[: len(hidden)])
        if self.embedding:
            self.embedding(batch.tokens, hidden)
        else:  # padding would keep its values from step to step, and grow until it overflows
            hidden.masked_fill_(batch.tokens.slots[: len(hidden), None] == INERT, 0)
        current = hidden
        for sublayer in [self.sublayers[index] for index in only] or self.sublayers:
            for out in self._taps.get(sublayer, ()):
                out[: len(current)] = current
            if wanted is not None and sublayer.part is self.mixers[-1]:
                self.mixers[-1].narrow_to_samples(batch)
                inner = sublayer.begin(batch, current)
                current, inner = hidden.index_select(0, wanted), inner.index_select(0, wanted)
                if self.adapters:
                    self.adapters.begin_step(batch.tokens.slots.index_select(0, wanted))
            else:
                inner = sublayer.begin(batch, current)
            sublayer.finish(inner, current)
        if wanted is not None:
            hidden.index_copy_(0, wanted.long(), current)
