"""Made-up steps on which kernels are checked and timed, and the measure by which a result is right."""

import contextlib
import contextvars
import io
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.attention.batch import Batch, Prefill, Shape
from paceline.attention.core import Capacity, LayerMemory
from paceline.attention.paged.dispatch import Kind, PagedAttention
from paceline.attention.paged.layout import PagedCache
from paceline.attention.recurrent.core import DeltaCore
from paceline.attention.recurrent.layout import DeltaHeads, DeltaInputs, DeltaWeights, States
from paceline.cache_groups import CacheGroup, FullGroup, blocks_for, pages_per_block
from paceline.config import EngineConfig
from paceline.device.chips import Backend
from paceline.device.launcher import Launcher
from paceline.device.tuning import Settings, choose_attention
from paceline.protocol import Admission, BlockUpdates, Plan
from paceline.sampling_params import SamplingParams
from paceline.worker.step.prepare import prepare
from paceline.worker.step.scratch import Scratch
from paceline.worker.step.tables import Tables

_NUM_DISTINCT_TOKENS = 4  # few, so that drafts find matches
_VECTORS_PER_PAGE = 96


class Row(NamedTuple):
    computed: int
    num_tokens: int = 1
    params: SamplingParams = SamplingParams()


class Workload:
    """A plan over `rows`, of which the decoding ones come first. Row i has slot i, and its blocks lie scattered.

    With `shared_blocks`, all rows decode, and begin with that many of the first row's blocks.
    """

    def __init__(
        self, rows: Sequence[Row], block_size: int, tokens_per_row: int = 1, num_steps: int = 1, shared_blocks: int = 0
    ) -> None:
        self._shared_blocks = shared_blocks
        self._rows = rows
        self._num_steps = num_steps
        self._positions, self._counts = positions, counts = np.array([row[:2] for row in rows], np.int32).T
        self._limits = positions + (counts + num_steps - 1) * tokens_per_row
        self.block_size = block_size
        self.num_blocks = int(self._blocks(FullGroup()).sum())
        self.max_len = int(self._limits.max()) + 1
        spans = np.stack([np.arange(len(rows)), counts.cumsum() - counts, counts, positions], 1)[counts > 1].tolist()
        contexts = tuple(self._limits[counts == 1].repeat(tokens_per_row).tolist())
        prefills = tuple(Prefill(*each) for each in spans)
        sizes = int(counts.sum()) * tokens_per_row, len(contexts)
        self.shape = Shape(*sizes, bool(prefills), tokens_per_row, contexts, prefills, bool(shared_blocks))

    def plan(self, groups: Sequence[CacheGroup] = (FullGroup(),)) -> Plan:
        """Its pages are the first of a cache of `cache_blocks(groups)`."""
        rng, slots = np.random.default_rng(0), np.arange(len(self._rows))
        lengths = self._positions + self._counts
        tokens = [rng.integers(_NUM_DISTINCT_TOKENS, size=length, dtype=np.int32) for length in lengths]
        ends = np.cumsum(self._num_pages(groups))
        pages_by_group = np.split(rng.permutation(ends[-1]).astype(np.int32), ends[:-1])
        return Plan(
            id=0,
            admissions=[
                Admission(slot, ids, len(ids) // 2, row.computed, self.max_len, slot, [], row.params)
                for slot, (row, ids) in enumerate(zip(self._rows, tokens, strict=True))
            ],
            block_updates=[
                BlockUpdates(slots.repeat(blocks), np.concatenate([np.arange(count) for count in blocks]), pages)
                for blocks, pages in zip(map(self._blocks, groups), pages_by_group, strict=True)
            ],
            slots=slots,
            positions=self._positions,
            counts=self._counts,
            limits=self._limits,
            num_steps=self._num_steps,
        )

    def cache_blocks(self, groups: Sequence[CacheGroup]) -> int:
        return blocks_for(sum(self._num_pages(groups)), pages_per_block(groups))

    def capacity(self, device: torch.device) -> Capacity:
        return Capacity(self.shape.num_tokens, len(self._rows) * self.shape.tokens_per_row, device)

    def place(self, device: torch.device, vocab_size: int = 32) -> tuple[Tables, Scratch]:
        config = EngineConfig.parse({"model": "none", "max_num_seqs": len(self._rows), "block_size": self.block_size})
        tables = Tables(config, self.max_len, vocab_size, [FullGroup()], device)
        tables.apply(self.plan())
        if count := self._shared_blocks:
            tables.block_tables[0][:, 1:, :count] = tables.block_tables[0][:, :1, :count]
            tables.rows.prefix_ids[: len(self._rows)] = 1
            tables.rows.prefix_lengths[: len(self._rows)] = count * self.block_size
        return tables, Scratch(tables, self.capacity(device))

    def _blocks(self, group: CacheGroup) -> np.ndarray:
        """How many each row has. A recurrent state is one, whatever the row's length."""
        return np.array([group.blocks_needed(limit, limit, self.block_size) for limit in self._limits.tolist()])

    def _num_pages(self, groups: Sequence[CacheGroup]) -> list[int]:
        return [int(self._blocks(group).sum()) * group.pages_per_block for group in groups]


class AttentionProblem:
    """One layer's attention over random queries and a random cache."""

    def __init__(self, workload: Workload, kind: Kind, launch: Launcher, device: torch.device) -> None:
        heads, shape = kind.heads, workload.shape
        tables, scratch = workload.place(device)
        prepare.torch_form(tables, scratch, shape)
        pages = torch.randn(workload.num_blocks + 1, 2 * heads.num_kv * workload.block_size * heads.size, device=device)
        memory = LayerMemory(pages.to(kind.cache_dtype).view(torch.uint8), tables.block_tables[0][0])
        self.cache = PagedCache.over(memory, heads, workload.block_size, kind.cache_dtype)
        self.qkv = torch.randn(shape.num_tokens, heads.qkv_width, dtype=kind.dtype, device=device)
        self.batch = Batch(scratch.rows, scratch.tokens, shape)
        self._capacity = workload.capacity(device)
        self._kind = kind
        self._launch = launch

    @cached_property
    def expected(self) -> Tensor:
        return self.bind("reference")()

    def bind(self, backend: Backend, settings: Settings | None = None) -> Callable[[], Tensor]:
        """`settings` replace the chip's own."""
        kind = self._kind
        choice = choose_attention(self._launch.chip, kind.head_bytes, kind.cache_dtype.itemsize == 1, settings)
        core = PagedAttention(self._launch, kind, self._capacity, choice, backend)
        core.begin_step(self.batch)
        qkv = self.qkv.clone()  # only now: attention reads its work lists while the kernel before it still runs
        return lambda: core(qkv, self.cache, self.batch)


class DeltaProblem:
    """One gated delta net's step, over random inputs and random states. Each state has several scattered pages."""

    def __init__(self, workload: Workload, heads: DeltaHeads, dtype: torch.dtype, device: torch.device) -> None:
        shape, (num_vectors, vector_bytes) = workload.shape, heads.need
        tables, scratch = workload.place(device)
        prepare.torch_form(tables, scratch, shape)
        num_rows, num_pages = len(tables.slots.records), -(-num_vectors // _VECTORS_PER_PAGE)
        table = torch.randperm(num_pages * num_rows, dtype=torch.int32, device=device).view(num_pages, num_rows)
        pages = torch.randn(table.numel() + 1, _VECTORS_PER_PAGE * vector_bytes // 4, device=device)
        projected = torch.randn(shape.num_tokens, heads.num_channels + 2 * heads.num_values, dtype=dtype, device=device)
        rates, biases = torch.rand(2, heads.num_values, device=device) * 0.2
        self.heads = heads
        self.batch = Batch(scratch.rows, scratch.tokens, shape)
        self.states = States.over(LayerMemory(pages.view(torch.uint8), table), heads)
        self.weights = DeltaWeights(torch.randn(heads.taps, heads.num_channels, device=device), rates, biases.clone())
        if not heads.corrects:
            channel_biases, skips = (
                torch.randn(size, device=device) for size in (heads.num_channels, heads.num_values)
            )
            self.weights = self.weights._replace(channel_biases=channel_biases, skips=skips)
            projected[:, heads.num_channels : -heads.num_values] = projected[:, -heads.num_values :]
        channels, gates = projected.tensor_split([heads.num_channels], 1)
        self.inputs = DeltaInputs(channels, gates, projected.shape[1], projected.shape[1])
        self._capacity = workload.capacity(device)

    def run(self, launch: Launcher) -> tuple[Tensor, Tensor]:
        """The outputs, and the matrices afterwards, by row. The problem's own states do not change."""
        heads, states = self.heads, self.states._replace(pages=self.states.pages.clone())
        out = self._bind(launch, states)()
        vectors = states.pages[states.table.T.long()].reshape(states.table.shape[1], -1, heads.width)
        return out, vectors[:, : heads.num_values * heads.value_size, : heads.key_size].to(out.dtype)

    def bind(self, launch: Launcher) -> Callable[[], Tensor]:
        """The step alone, for timing. It works on a copy of the states."""
        return self._bind(launch, self.states._replace(pages=self.states.pages.clone()))

    def _bind(self, launch: Launcher, states: States) -> Callable[[], Tensor]:
        core = DeltaCore(launch, self.heads, self._capacity)
        core.begin_step(self.batch)
        # The copy also keeps kernels apart: the rule reads the rows while the kernel before it still runs.
        inputs = self.inputs._replace(gates=self.inputs.gates.contiguous(), gate_stride=2 * self.heads.num_values)
        return lambda: core(self.weights, inputs, states, self.batch)


class Mismatch(Exception):
    """A kernel's result is not that of its reference."""


def require_close(actual: Tensor, expected: Tensor) -> None:
    """Judges each row by its own size: attention over a long context is so small that a fixed margin would pass 0."""
    if not expected.is_floating_point():
        if num_wrong := int((actual != expected).sum()):
            raise Mismatch(f"{num_wrong} of {expected.numel()} values differ from the reference")
        return
    misses, sizes = ((actual.float() - expected.float()).flatten(1), expected.float().flatten(1))
    # A token whose experts are all on other ranks has a row of zeros, which must be matched exactly.
    error = float((misses.norm(dim=1) / sizes.norm(dim=1).clamp(min=torch.finfo(torch.float32).tiny)).max())
    if not error <= (1e-3 if expected.dtype == torch.float32 else 3e-2):  # NaN fails too
        raise Mismatch(f"a row is off from the reference by {error:.2%}")


def without_listings() -> contextlib.AbstractContextManager[object]:
    """Triton prints all the assembly of a kernel that does not fit, besides raising an error."""
    return contextlib.redirect_stdout(io.StringIO())


def compile_ahead(launch: Launcher, jobs: Iterable[Callable[[], object]]) -> None:
    """Compiles what the jobs launch, on all cores. Errors are left to recur when each job runs by itself."""

    def run_all() -> None:
        with contextlib.suppress(Exception), without_listings(), launch.compiling():
            for job in jobs:
                with contextlib.suppress(Exception):
                    job()

    if launch.chip.target != "cpu":
        contextvars.copy_context().run(run_all)  # after an error, Triton would stay in its asynchronous mode
