"""Several MLPs beside each other, each between norms of its own."""

from collections.abc import Callable

from torch import Tensor

from paceline.attention.batch import Batch
from paceline.checkpoint.spec import BranchesSpec, PartSpec
from paceline.worker.layers.part import Part
from paceline.worker.ops.norm import Norm, normalize
from paceline.worker.rank import Rank


class Branches(Part):
    """A norm needs the sum over ranks, so this part sums its branches' terms itself, all in one collective."""

    is_whole = True

    def __init__(self, spec: BranchesSpec, rank: Rank, build: Callable[[PartSpec, Rank], Part]) -> None:
        size = rank.spec.hidden_size
        self._parts = [build(each.part, rank) for each in spec.branches]
        self._input_norms = [each.input_norm and rank.read.norm(each.input_norm, size) for each in spec.branches]
        self._output_norms = [rank.read.norm(each.output_norm, size) for each in spec.branches]
        self._launch = rank.launch
        self._collectives = rank.collectives

    def begin(self, batch: Batch, hidden: Tensor, norm: Norm | None) -> Tensor:
        hidden = hidden if norm is None else normalize(self._launch, hidden, norm)
        terms = hidden.new_empty((len(self._parts), *hidden.shape))
        for part, own_norm, term in zip(self._parts, self._input_norms, terms, strict=True):
            part.finish(part.begin(batch, hidden, own_norm), term, accumulate=False)
        self._collectives.all_reduce(terms)
        return terms.transpose(0, 1)

    def finish(self, inner: Tensor, out: Tensor, accumulate: bool) -> None:
        for index, (term, norm) in enumerate(zip(inner.unbind(1), self._output_norms, strict=True)):
            normalize(self._launch, term.contiguous(), norm, out, accumulate or index > 0)
