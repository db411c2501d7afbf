"""What a layer asks of its parts."""

from abc import ABC, abstractmethod

from torch import Tensor

from paceline.attention.batch import Batch
from paceline.attention.core import Core, LayerMemory
from paceline.worker.ops.norm import Norm


class Part(ABC):
    """A mixer or an MLP, built from its spec and a `Rank`. It runs in two halves, and tokens may leave in between."""

    is_whole = False  # every rank gives the whole output, rather than a term of it

    @abstractmethod
    def begin(self, batch: Batch, hidden: Tensor, norm: Norm | None) -> Tensor:
        """From `norm(hidden)` to whatever `finish` needs, [tokens, ...]."""

    @abstractmethod
    def finish(self, inner: Tensor, out: Tensor, accumulate: bool) -> None:
        """Writes or adds to `out` this rank's term of the output. No token sees another here."""


class Mixer(Part):
    """A part with a cache, which its core declares."""

    core: Core

    @abstractmethod
    def attach(self, memory: LayerMemory, max_model_len: int) -> None:
        """Gives it its cache. A first one serves for measuring, and the last for good."""

    def narrow_to_samples(self, batch: Batch) -> None:
        """Comes before `begin` in the model's last mixer, if only each row's last token will go on to `finish`."""

    def warm_up(self, max_model_len: int) -> None:
        """Prepares what inert steps do not reach, for all mixers that share its core."""
