"""All that a request is on the device, by slot, and the upload that applies a plan to it.

The tables are views of one int32 arena, so a whole plan is a single scatter of (address, value) pairs.
"""

import math
import struct
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from paceline.protocol import MAX_STOP_IDS, RUNNING, Admission, Plan


class Field(IntEnum):
    """The columns of a slot's record. Those from TEMPERATURE on hold the bits of a float32."""

    COMPUTED = 0
    LENGTH = 1
    STATUS = 2
    MAX_LENGTH = 3
    MIN_LENGTH = 4
    NUM_STOP_IDS = 5
    KEY_LOW = 6
    KEY_HIGH = 7
    PENALIZED = 8
    BIASED = 9
    MASKED = 10
    TOP_K = 11  # 0 is off
    TEMPERATURE = 12  # 0 is greedy
    TOP_P = 13
    MIN_P = 14
    PRESENCE = 15
    FREQUENCY = 16
    REPETITION = 17


_RECORD = struct.Struct(f"={Field.TEMPERATURE:d}I{len(Field) - Field.TEMPERATURE}f")


class Tables:
    """A slot's `seen`, `biases` and `masks` are meaningful only while its record has the matching flag."""

    def __init__(
        self, num_slots: int, max_model_len: int, block_size: int, vocab_size: int, device: torch.device
    ) -> None:
        self.vocab_size = vocab_size
        self.max_rows = max(16, 1 << (num_slots - 1).bit_length())
        vocab_width = _padded(vocab_size, 32)
        shapes = {
            "rows": (3, self.max_rows),
            "records": (num_slots, len(Field)),
            "stop_ids": (num_slots, MAX_STOP_IDS),
            "tokens": (num_slots, max_model_len + 1),
            "block_table": (num_slots, -(-max_model_len // block_size)),
            "seen": (num_slots, vocab_width),
            "biases": (num_slots, vocab_width),
            "masks": (num_slots, vocab_width // 32),
        }
        sizes = [_padded(math.prod(shape), 32) for shape in shapes.values()]
        self._arena = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        parts = zip(shapes.items(), self._arena.split(sizes), strict=True)
        views = {name: part[: math.prod(shape)].view(shape) for (name, shape), part in parts}
        self._rows = views["rows"]
        self.row_slots, self.row_limits, self.row_dense = self._rows  # the plan's rows; an unused one has limit 0
        self.records = views["records"]
        self.stop_ids = views["stop_ids"]
        self.tokens = views["tokens"]
        self.block_table = views["block_table"]
        self.seen = views["seen"]  # twice a token's count in the output, plus one if the prompt has it
        self.biases = views["biases"].view(torch.float32)
        self.masks = views["masks"]

    def apply(self, plan: Plan, dense_rows: list[int]) -> None:
        rows = np.zeros(self._rows.shape, np.int32)
        rows[0, : len(plan.slots)], rows[1, : len(plan.slots)], rows[2, dense_rows] = plan.slots, plan.limits, 1
        writes = [
            _cells(self._rows, 0, rows.ravel()),
            _cells(self.block_table, plan.block_slots.astype(np.int64), plan.block_ids, plan.block_indices),
            *(write for admission in plan.admissions for write in self._admit(admission)),
            *(_cells(self.masks, slot, self._mask_words(mask)) for slot, mask in plan.masks.items()),
        ]
        for table, wanted in ((self.seen, _is_penalized), (self.biases, _is_biased)):
            if slots := [admission.slot for admission in plan.admissions if wanted(admission)]:
                table.index_fill_(0, upload(np.array(slots, np.int64), table.device), 0)
        addresses, values = (upload(np.concatenate(part), self._arena.device) for part in zip(*writes, strict=True))
        self._arena.scatter_(0, addresses, values)

    def _admit(self, admission: Admission) -> list[tuple[np.ndarray, np.ndarray]]:
        slot, tokens, bias = admission.slot, admission.tokens, admission.params.logit_bias
        writes = [
            _cells(self.records, slot, self._record(admission)),
            _cells(self.tokens, slot, tokens),
        ]
        if admission.stop_ids:
            writes.append(_cells(self.stop_ids, slot, np.array(admission.stop_ids, np.int32)))
        if _is_penalized(admission):  # a repeated token writes the same value each time
            writes.append(_cells(self.seen, slot, _seen_values(tokens, admission.num_prompt_tokens), tokens))
        if bias:
            values = np.array(list(bias.values()), np.float32).view(np.int32)
            writes.append(_cells(self.biases, slot, values, np.array(list(bias), np.int64)))
        return writes

    def _record(self, admission: Admission) -> np.ndarray:
        params = admission.params
        fields: dict[int, float] = {
            Field.COMPUTED: admission.computed,
            Field.LENGTH: len(admission.tokens),
            Field.STATUS: RUNNING,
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

    def _mask_words(self, mask: bytes) -> np.ndarray:
        size = self.masks.shape[1] * 4
        return np.frombuffer(mask[:size].ljust(size, b"\0"), np.int32)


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
