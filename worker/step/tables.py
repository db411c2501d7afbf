"""All that a request is on the device, by slot, and the upload that applies a plan to it.

The tables are views of one int32 arena, so a whole plan is a single scatter of (address, value) pairs.
"""

import copy
import math
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.cache_groups import CacheGroup
from paceline.config import EngineConfig
from paceline.protocol import MAX_STOP_IDS, RUNNING, Admission, BlockUpdates, Plan, Prefixes


class Field(IntEnum):
    """The columns of a slot's record. Those from TEMPERATURE on hold the bits of a float32."""

    COMPUTED = 0
    LENGTH = 1
    STATUS = 2
    ACCEPTED = 3  # drafts, in the slot's last step
    MAX_LENGTH = 4
    MIN_LENGTH = 5
    NUM_STOP_IDS = 6
    KEY_LOW = 7
    KEY_HIGH = 8
    PENALIZED = 9
    BIASED = 10
    MASKED = 11
    TOP_K = 12  # 0 is off
    TEMPERATURE = 13  # 0 is greedy
    TOP_P = 14
    MIN_P = 15
    PRESENCE = 16
    FREQUENCY = 17
    REPETITION = 18


_RECORD = struct.Struct(f"={Field.TEMPERATURE:d}I{len(Field) - Field.TEMPERATURE}f")


class PlanRows(NamedTuple):
    slots: Tensor
    limits: Tensor  # 0 for a row that the plan does not use
    prefix_ids: Tensor
    prefix_lengths: Tensor


class SlotTables(NamedTuple):
    """A line for each slot. The last three are meaningful only while its record has the matching flag."""

    records: Tensor
    tokens: Tensor
    stop_ids: Tensor
    seen: Tensor  # twice a token's count in the output, plus one if the prompt has it
    biases: Tensor  # float32
    masks: Tensor


class Tables:
    def __init__(
        self,
        config: EngineConfig,
        max_model_len: int,
        vocab_size: int,
        groups: Sequence[CacheGroup],
        device: torch.device,
    ) -> None:
        self.vocab_size = vocab_size
        num_slots, vocab_width = config.num_slots, _padded(vocab_size, 32)
        # Padded, so that every lane is aligned alike.
        lengths = [_padded(group.most_blocks(max_model_len, config.block_size), 4) for group in groups]
        widths = (len(Field), max_model_len + 1, MAX_STOP_IDS, vocab_width, vocab_width, vocab_width // 32)
        shapes = [
            (len(PlanRows._fields), max(16, 1 << (num_slots - 1).bit_length())),
            *((num_slots, width) for width in widths),
            *((group.pages_per_block, num_slots, length) for group, length in zip(groups, lengths, strict=True)),
        ]
        sizes = [_padded(math.prod(shape), 32) for shape in shapes]
        self._arena = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        parts = zip(shapes, self._arena.split(sizes), strict=True)
        self._rows, *views = (part[: math.prod(shape)].view(shape) for shape, part in parts)
        self.rows = PlanRows(*self._rows)
        slots = SlotTables(*views[: len(widths)])
        self.slots = slots._replace(biases=slots.biases.view(torch.float32))
        self.block_tables = views[len(widths) :]  # for each cache group, [lanes, slots, blocks]

    def apply(self, plan: Plan) -> None:
        writes = [
            _cells(self._rows, 0, self.lay_out(plan.slots, plan.limits, plan.prefixes).ravel()),
            *map(_block_cells, self.block_tables, plan.block_updates),
            *(write for admission in plan.admissions for write in self._admit(admission)),
        ]
        for table, wanted in ((self.slots.seen, _is_penalized), (self.slots.biases, _is_biased)):
            if slots := [admission.slot for admission in plan.admissions if wanted(admission)]:
                table.index_fill_(0, upload(np.array(slots, np.int64), table.device), 0)
        addresses, values = (upload(np.concatenate(part), self._arena.device) for part in zip(*writes, strict=True))
        self._arena.scatter_(0, addresses, values)

    def lay_out(self, slots: np.ndarray, limits: np.ndarray, prefixes: Prefixes | None = None) -> np.ndarray:
        """The values of `rows`, on the host."""
        rows = np.zeros(self._rows.shape, np.int32)
        rows[:2, : len(slots)] = slots, limits
        if prefixes:
            rows[2:, : len(slots)] = prefixes.ids, prefixes.lengths
        return rows

    def shadow(self) -> "Tables":
        """The same tables, but with rows and records of their own."""
        other = copy.copy(self)
        other._rows = self._rows.clone()
        other.rows, other.slots = PlanRows(*other._rows), self.slots._replace(records=self.slots.records.clone())
        return other

    def set_rows(self, rows: Tensor) -> None:
        """Replaces the rows that `apply` wrote."""
        self._rows.copy_(rows)

    def set_masks(self, slots: Sequence[int], masks: Sequence[bytes]) -> None:
        table = self.slots.masks
        size = table.shape[1] * table.itemsize
        words = np.frombuffer(bytearray().join(mask[:size].ljust(size, b"\0") for mask in masks), np.int32)
        rows = upload(words.reshape(len(masks), -1), table.device)
        table.index_copy_(0, upload(np.array(slots, np.int64), table.device), rows)

    def _admit(self, admission: Admission) -> list[tuple[np.ndarray, np.ndarray]]:
        slot, tokens, bias = admission.slot, admission.tokens, admission.params.logit_bias
        writes = [
            _cells(self.slots.records, slot, self._record(admission)),
            _cells(self.slots.tokens, slot, tokens),
        ]
        if admission.stop_ids:
            writes.append(_cells(self.slots.stop_ids, slot, np.array(admission.stop_ids, np.int32)))
        if _is_penalized(admission):  # a repeated token writes the same value each time
            writes.append(_cells(self.slots.seen, slot, _seen_values(tokens, admission.num_prompt_tokens), tokens))
        if bias:
            values = np.array(list(bias.values()), np.float32).view(np.int32)
            writes.append(_cells(self.slots.biases, slot, values, np.array(list(bias), np.int64)))
        return writes

    def _record(self, admission: Admission) -> np.ndarray:
        params = admission.params
        fields: dict[int, float] = {
            Field.COMPUTED: admission.computed,
            Field.LENGTH: len(admission.tokens),
            Field.STATUS: RUNNING,
            Field.ACCEPTED: 0,
            Field.MAX_LENGTH: admission.max_length,
            Field.MIN_LENGTH: min(admission.num_prompt_tokens + params.min_tokens, admission.max_length),
            Field.NUM_STOP_IDS: len(admission.stop_ids),
            Field.KEY_LOW: admission.noise_key & 0xFFFFFFFF,
            Field.KEY_HIGH: admission.noise_key >> 32,
            Field.PENALIZED: _is_penalized(admission),
            Field.BIASED: _is_biased(admission),
            Field.MASKED: admission.masked,
            Field.TOP_K: params.top_k if 0 < params.top_k < self.vocab_size else 0,
            Field.TEMPERATURE: 0.0 if params.greedy else params.temperature,
            Field.TOP_P: params.top_p,
            Field.MIN_P: params.min_p,
            Field.PRESENCE: params.presence_penalty,
            Field.FREQUENCY: params.frequency_penalty,
            Field.REPETITION: params.repetition_penalty,
        }
        return np.frombuffer(_RECORD.pack(*[fields[index] for index in range(len(fields))]), np.int32)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Does not wait. torch keeps the pinned copy from being reused until the transfer is done."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def _cells(
    table: Tensor, row: int | np.ndarray, values: np.ndarray, columns: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The arena's addresses for `values` in a row of `table`: at `columns`, or from the row's start."""
    offsets = np.arange(len(values)) if columns is None else columns.astype(np.int64)
    return int(table.storage_offset()) + row * table.stride(0) + offsets, values


def _block_cells(table: Tensor, updates: BlockUpdates) -> tuple[np.ndarray, np.ndarray]:
    addresses, pages = _cells(table[0], updates.slots.astype(np.int64), updates.pages, updates.indices)
    return (addresses[:, None] + np.arange(len(table)) * table.stride(0)).ravel(), pages


def _seen_values(tokens: np.ndarray, num_prompt_tokens: int) -> np.ndarray:
    if len(tokens) == num_prompt_tokens:
        return np.ones_like(tokens)
    distinct, index = np.unique(tokens, return_inverse=True)
    seen = 2 * np.bincount(index[num_prompt_tokens:], minlength=len(distinct)).astype(np.int32)
    seen[index[:num_prompt_tokens]] |= 1
    return seen[index]


def _is_penalized(admission: Admission) -> bool:
    params = admission.params
    return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)


def _is_biased(admission: Admission) -> bool:
    return bool(admission.params.logit_bias)


def _padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit
