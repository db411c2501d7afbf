"""Slot tables in a chosen state, for testing kernels without a model: interpreted here, compiled on a GPU."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from paceline.attention.batch import Batch, Prefill, Shape
from paceline.attention.core import Capacity, LayerMemory
from paceline.attention.paged.layout import PagedCache
from paceline.cache_groups import FullGroup
from paceline.config import EngineConfig
from paceline.device import fp8
from paceline.device.chips import detect
from paceline.device.launcher import Launcher
from paceline.protocol import Admission, BlockUpdates, Plan, Prefixes
from paceline.sampling_params import SamplingParams
from paceline.worker.step.prepare import prepare
from paceline.worker.step.scratch import Scratch
from paceline.worker.step.tables import Tables

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter has no real bfloat16.
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
BLOCK_SIZE = 16
# Values of `Chip.fp8`. Every device can run the kernels of a chip without the format, and the interpreter all.
FP8_HARDWARE = [None, *fp8.LARGEST] if DEVICE.type == "cpu" else list(dict.fromkeys([None, detect(DEVICE).fp8]))
TORCH = Launcher(detect(DEVICE), num_compute_units=4, runs_triton=False)


def launcher(**changes):
    """For this device's chip, with `changes` to its entry."""
    return Launcher(replace(detect(DEVICE), **changes), num_compute_units=4)


def assert_close(actual, expected):
    tolerance = 1e-4 if actual.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(actual.float(), expected.float(), atol=tolerance, rtol=tolerance)


def row(
    computed,
    count=1,
    length=None,
    tokens=None,
    num_prompt_tokens=None,
    stop_ids=(),
    max_length=None,
    prefix=(0, 0),
    **params,
):
    """A row that has `computed` tokens in the cache and now computes `count`; a count of 0 makes it inert."""
    length = len(tokens) if tokens else length or computed + max(count, 1)
    return locals()


class State:
    """Applies one plan to fresh tables. Slots and blocks are scattered. Rows with a count above 1 must come last."""

    def __init__(self, rows, vocab_size=100, width=1, masks=None, device=DEVICE):
        rng = random.Random(0)
        max_len = max(each["length"] for each in rows) + 24
        blocks_each = -(-max_len // BLOCK_SIZE)
        self.num_blocks = blocks_each * len(rows)
        self.slots = rng.sample(range(len(rows) + 2), len(rows))
        admissions = [
            Admission(
                slot=slot,
                tokens=np.array(each["tokens"] or rng.choices(range(vocab_size), k=each["length"]), np.int32),
                num_prompt_tokens=each["num_prompt_tokens"] or each["length"],
                computed=each["computed"],
                max_length=each["max_length"] or max_len,
                noise_key=rng.getrandbits(64),
                stop_ids=list(each["stop_ids"]),
                params=SamplingParams(**each["params"]),
                masked=index in (masks or {}),
            )
            for index, (slot, each) in enumerate(zip(self.slots, rows, strict=True))
        ]
        positions = np.array([each["computed"] for each in rows], np.int32)
        counts = np.array([each["count"] for each in rows], np.int32)
        plan = Plan(
            id=0,
            admissions=admissions,
            block_updates=[
                BlockUpdates(
                    slots=np.repeat(self.slots, blocks_each),
                    indices=np.tile(np.arange(blocks_each), len(rows)),
                    pages=np.array(rng.sample(range(self.num_blocks), self.num_blocks), np.int32),
                )
            ],
            slots=np.array(self.slots),
            positions=positions,
            counts=counts,
            limits=positions + counts * width,
            num_steps=1,
            prefixes=Prefixes(*np.array([each["prefix"] for each in rows], np.int32).T),
        )
        config = EngineConfig(model="none", max_num_seqs=len(rows) + 2, block_size=BLOCK_SIZE)
        self.tables = Tables(config, max_len, vocab_size, [FullGroup()], device)
        self.tables.apply(plan)
        if masks:
            self.tables.set_masks([self.slots[index] for index in masks], list(masks.values()))

        widths = np.maximum(counts, width)
        starts, decodes = np.cumsum(widths) - widths, counts <= 1
        columns = zip(range(len(rows)), starts, counts, positions, strict=True)
        prefills = tuple(Prefill(*map(int, each)) for each in columns if each[2] > 1)
        contexts = tuple((positions[decodes] + width).repeat(width).tolist())
        shares = bool(plan.prefixes.ids.any())
        self.shape = Shape(int(widths.sum()), len(contexts), bool(prefills), width, contexts, prefills, shares)
        self.capacity = Capacity(self.shape.num_tokens + 8, (len(rows) + 2) * width, device)
        self.scratch = Scratch(self.tables, self.capacity)

    def prepare(self, launch=TORCH, shape=None):
        prepare(launch, self.tables, self.scratch, shape or self.shape)
        return Batch(self.scratch.rows, self.scratch.tokens, shape or self.shape)

    def paged_cache(self, heads, dtype, fill):
        """It takes the second half of each page, as a small layer does beside another."""
        size = 2 * heads.num_kv * BLOCK_SIZE * heads.size
        pages = fill(torch.empty(self.num_blocks + 1, 2 * size, device=DEVICE)).to(dtype)[:, size:]
        return PagedCache.over(
            LayerMemory(pages.view(torch.uint8), self.tables.block_tables[0][0]), heads, BLOCK_SIZE, dtype
        )
