"""Made-up steps on which kernels are checked and timed, and the measure by which a result is right."""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.attention.architectures import Backend
from paceline.attention.batch import Heads, Partition, Prefill, Shape
from paceline.attention.dispatch import Attention
from paceline.attention.launcher import Launcher
from paceline.protocol import Admission, Plan
from paceline.sampling_params import SamplingParams
from paceline.worker import fp8
from paceline.worker.kernels import Kernels
from paceline.worker.kernels.operands import Scratch
from paceline.worker.tables import Tables

_NUM_DISTINCT_TOKENS = 4  # few, so that drafts find matches


class Row(NamedTuple):
    computed: int
    num_tokens: int = 1
    params: SamplingParams = SamplingParams()


class Workload:
    """One step over `rows`, of which the decoding ones come first. Row i has slot i, and its blocks lie scattered."""

    def __init__(self, rows: Sequence[Row], block_size: int, tokens_per_row: int = 1) -> None:
        rng = np.random.default_rng(0)
        positions, counts = np.array([row[:2] for row in rows], np.int32).T
        limits = positions + counts * tokens_per_row
        blocks = -(-limits // block_size)
        self.block_size = block_size
        self.num_blocks = int(blocks.sum())
        self.max_len = int(limits.max()) + 1
        tokens = [rng.integers(_NUM_DISTINCT_TOKENS, size=length, dtype=np.int32) for length in positions + counts]
        self.plan = Plan(
            id=0,
            admissions=[
                Admission(slot, ids, len(ids) // 2, row.computed, self.max_len, slot, [], row.params)
                for slot, (row, ids) in enumerate(zip(rows, tokens, strict=True))
            ],
            block_slots=np.arange(len(rows)).repeat(blocks),
            block_indices=np.concatenate([np.arange(count) for count in blocks]),
            block_ids=rng.permutation(self.num_blocks).astype(np.int32),
            slots=np.arange(len(rows)),
            positions=positions,
            counts=counts,
            limits=limits,
            num_steps=1,
        )
        spans = np.stack([counts.cumsum() - counts, counts, positions], 1)[counts > 1].tolist()
        contexts = tuple(limits[counts == 1].repeat(tokens_per_row).tolist())
        prefills = tuple(Prefill(*each) for each in spans)
        self.shape = Shape(
            int(counts.sum()) * tokens_per_row, len(contexts), bool(prefills), tokens_per_row, contexts, prefills
        )

    def place(self, partition: Partition, device: torch.device, vocab_size: int = 32) -> tuple[Tables, Scratch]:
        num_rows = len(self.plan.slots)
        tables = Tables(num_rows, self.max_len, self.block_size, vocab_size, device)
        tables.apply(self.plan, [])
        return tables, Scratch(tables, partition, self.shape.num_tokens, num_rows * self.shape.tokens_per_row)


class AttentionProblem:
    """One layer's attention over random queries and a random cache."""

    def __init__(
        self,
        workload: Workload,
        heads: Heads,
        window: int,
        dtype: torch.dtype,
        device: torch.device,
        launch: Launcher,
        fp8_cache: bool = False,
    ) -> None:
        self._workload = workload
        self._heads = heads
        self._window = window
        self._launch = launch
        layout = (2, workload.num_blocks + 1, heads.num_kv, workload.block_size, heads.size)
        self._cache = torch.randn(layout, dtype=dtype, device=device)
        if fp8_cache:
            self._cache = self._cache.to(launch.architecture.fp8 or fp8.STANDARD)
        self._qkv = torch.randn(workload.shape.num_tokens, heads.qkv_width, dtype=dtype, device=device)

    @cached_property
    def expected(self) -> Tensor:
        return self.bind(self._launch, "reference")()

    def bind(self, launch: Launcher, backend: Backend) -> Callable[[], Tensor]:
        workload, qkv = self._workload, self._qkv
        attention = Attention(launch, backend, self._heads, len(qkv), False, qkv.dtype, qkv.device)
        tables, scratch = workload.place(attention.partition, qkv.device)
        Kernels(launch if backend == "triton" else None).prepare(tables, scratch, workload.shape, workload.block_size)
        attention.qkv.copy_(
            qkv
        )  # after `prepare`: attention reads its work lists while the kernel before it still runs
        return lambda: attention(self._cache, scratch.batch, workload.shape, self._window)


class Mismatch(Exception):
    """A kernel's result is not that of its reference."""


def require_close(actual: Tensor, expected: Tensor) -> None:
    """Judges each row by its own size: attention over a long context is so small that a fixed margin would pass 0."""
    if not expected.is_floating_point():
        if num_wrong := int((actual != expected).sum()):
            raise Mismatch(f"{num_wrong} of {expected.numel()} values differ from the reference")
        return
    misses, sizes = ((actual.float() - expected.float()).flatten(1), expected.float().flatten(1))
    error = float((misses.norm(dim=1) / sizes.norm(dim=1)).max())
    if not error <= (1e-3 if expected.dtype == torch.float32 else 3e-2):  # NaN fails too
        raise Mismatch(f"a row is off from the reference by {error:.2%}")


def compile_ahead(launch: Launcher, jobs: Iterable[Callable[[], object]]) -> None:
    """Compiles what the jobs launch, on all cores. Errors are left to recur when each job runs by itself."""

    def run_all() -> None:
        with contextlib.suppress(Exception), launch.compiling():
            for job in jobs:
                with contextlib.suppress(Exception):
                    job()

    if launch.architecture.target != "cpu":
        contextvars.copy_context().run(run_all)  # after an error, Triton would stay in its asynchronous mode
