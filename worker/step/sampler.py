"""Sampling in torch, by its definition: adjust the logits, sort, filter, and take the best after adding noise.

The best of score plus Gumbel noise is an exact draw from the softmax. The noise is a hash of the request's key, the
position and the token, so a draw does not depend on the batch, the plan, the rank or the device.
"""

import torch
from torch import Tensor

from paceline.device.operation import Operation
from paceline.worker.step.scratch import Samples
from paceline.worker.step.tables import Field, SlotTables, Tables

# Odd multipliers that scatter the bits of a 32-bit word.
MIX_FIRST, MIX_SECOND, MIX_THIRD = 0x7FEB352D, 0x446CA68B, 0x61C88647
MAX_SCORE = 1e30


@Operation
def sample(logits: Tensor, tables: Tables, samples: Samples) -> None:
    """Writes `samples.drawn` for the live ones of `len(logits)` samples.

    It reads the settings on the host to skip what is off, so it is for the CPU.
    """
    live = (samples.slots[: len(logits)] >= 0).nonzero()[:, 0]
    slots, positions = samples.slots[live], samples.positions[live]
    records, scores = tables.slots.records[slots], logits[:, : tables.vocab_size].index_select(0, live).float()
    for row, (slot, position, record) in enumerate(
        zip(slots.tolist(), positions.tolist(), records.tolist(), strict=True)
    ):
        settings = records[row].view(torch.float32).tolist()
        _adjust(scores[row], tables.slots, slot, position, record, settings)
        if settings[Field.TEMPERATURE] > 0:
            scores[row] /= settings[Field.TEMPERATURE]
        scores[row].nan_to_num_(-torch.inf, MAX_SCORE, -torch.inf).clamp_(max=MAX_SCORE)
        if settings[Field.TEMPERATURE] > 0:
            _filter(scores[row], record[Field.TOP_K], settings[Field.TOP_P], settings[Field.MIN_P])
            scores[row] += gumbel_noise(records[row], position, tables.vocab_size)
    samples.drawn[live] = scores.argmax(1).int()


def gumbel_noise(record: Tensor, position: int, vocab_size: int) -> Tensor:
    key = _mix(_mix(record[Field.KEY_LOW] + position) ^ record[Field.KEY_HIGH])
    bits = torch.arange(vocab_size, dtype=torch.int32, device=record.device) * MIX_THIRD + key
    bits = (bits ^ ((bits >> 16) & 0xFFFF) ^ _mix(key + position)) * MIX_FIRST
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * MIX_SECOND
    uniform = (((bits >> 9) & 0x7FFFFF) + 0.5) / 2**23
    return -torch.log(-torch.log(uniform))


def _mix(word: Tensor) -> Tensor:
    """A bijection of int32. The masks make the shifts logical."""
    word = (word ^ ((word >> 16) & 0xFFFF)) * MIX_FIRST
    word = (word ^ ((word >> 15) & 0x1FFFF)) * MIX_SECOND
    return word ^ ((word >> 16) & 0xFFFF)


def _adjust(
    scores: Tensor, tables: SlotTables, slot: int, position: int, record: list[int], settings: list[float]
) -> None:
    size = len(scores)
    if record[Field.BIASED]:
        scores += tables.biases[slot, :size]
    if record[Field.PENALIZED]:
        drafts = tables.tokens[slot, record[Field.LENGTH] : position + 1]
        seen, repetition = tables.seen[slot, :size] + 2 * drafts.bincount(minlength=size), settings[Field.REPETITION]
        scores.copy_(torch.where(seen > 0, torch.where(scores > 0, scores / repetition, scores * repetition), scores))
        scores -= settings[Field.FREQUENCY] * (seen >> 1) + settings[Field.PRESENCE] * (seen > 1)
    if record[Field.MASKED]:
        ids = torch.arange(size, device=scores.device)
        scores.masked_fill_((tables.masks[slot, ids // 32] >> ids % 32) & 1 == 0, -torch.inf)
    if position + 1 < record[Field.MIN_LENGTH]:
        scores[tables.stop_ids[slot, : record[Field.NUM_STOP_IDS]]] = -torch.inf


def _filter(scores: Tensor, top_k: int, top_p: float, min_p: float) -> None:
    """Applies min-p, top-k and top-p, in that order. Tokens that tie stay or go together."""
    if min_p > 0:
        scores.masked_fill_(scores < scores.max() + scores.new_tensor(min_p).log(), -torch.inf)
    if top_k > 0:
        scores.masked_fill_(scores < scores.topk(top_k).values[-1], -torch.inf)
    if top_p < 1:
        ordered = scores.sort(descending=True).values
        num_kept = int((ordered.double().softmax(0).cumsum(0) < top_p).sum()) + 1
        scores.masked_fill_(scores < ordered[:num_kept][-1], -torch.inf)
