"""Attention in the expanded form, over one piece of the line of contexts: each head has keys and values of its own."""

from typing import NamedTuple

import torch
from torch import Tensor

from paceline.attention.latent.contexts import Contexts
from paceline.attention.latent.layout import HeadQueries, LatentHeads
from paceline.attention.paged.work_lists import WorkLists
from paceline.device.operation import Operation

_QUERY_CHUNK = 128


class Expanded(NamedTuple):
    by_head: Tensor  # [places, heads, resting_size + value_size]
    keys: Tensor  # [places, key_size], as cached: all heads share the turned part


class Seen(NamedTuple):
    """What each token has made of the pieces so far."""

    attended: Tensor  # [tokens, heads, value_size]
    log_masses: Tensor  # float32 [tokens, heads]: the logarithm of its weights' sum


@Operation
def attend_piece(
    heads: LatentHeads,
    queries: HeadQueries,
    piece: Expanded,
    places: range,
    contexts: Contexts,
    lists: WorkLists,
    seen: Seen,
) -> None:
    """Pieces come in the line's order. The one in which a context begins overwrites `seen`, and later ones add."""
    for row, offset in zip(contexts.prefills, contexts.offsets, strict=False):
        for first in range(0, row.length, _QUERY_CHUNK):
            tokens = slice(row.start + first, row.start + min(first + _QUERY_CHUNK, row.length))
            own = range(offset + row.position + first, offset + row.position + tokens.stop - row.start)
            if visible := range(max(offset, places.start), min(own.stop, places.stop)):
                part = Expanded(*(each[visible.start - places.start : visible.stop - places.start] for each in piece))
                earlier = Seen(*(each[tokens] for each in seen))
                scores = _scores(heads, queries.resting[tokens], queries.turned[tokens], part, own[0] - visible[0])
                _add(earlier, scores, part.by_head[:, :, heads.resting_size :], offset < places.start)


def _scores(heads: LatentHeads, resting: Tensor, turned: Tensor, part: Expanded, first_own: int) -> Tensor:
    """[tokens, heads, keys], where the first token's own key has the index `first_own`."""
    scores = torch.einsum("thd,khd->thk", resting.float(), part.by_head[:, :, : heads.resting_size].float())
    scores += turned.float() @ part.keys[:, heads.latent_size :].float().T
    later = scores.new_ones((len(scores), len(part.keys)), dtype=torch.bool).triu(first_own + 1)
    return (scores * heads.scale).masked_fill(later[:, None], -torch.inf)


def _add(seen: Seen, scores: Tensor, values: Tensor, resumes: bool) -> None:
    log_masses = scores.logsumexp(2).logaddexp(seen.log_masses) if resumes else scores.logsumexp(2)
    attended = torch.einsum("thk,khd->thd", (scores - log_masses[:, :, None]).exp(), values.float())
    if resumes:
        attended += seen.attended * (seen.log_masses - log_masses).exp()[:, :, None]
    seen.attended.copy_(attended)
    seen.log_masses.copy_(log_masses)
