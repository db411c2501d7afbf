"""A made-up step of latent attention, on which its kernels are checked and timed."""

import torch
from torch import Tensor

from paceline.attention.batch import Batch
from paceline.attention.core import LayerMemory
from paceline.attention.latent.core import Kind, LatentCore
from paceline.attention.latent.layout import HeadQueries, IndexQueries, KeyCache, LatentHeads
from paceline.attention.latent.select import select
from paceline.attention.latent.store import KeyTurning, turn_and_store
from paceline.device.launcher import Launcher
from paceline.hardware.workloads import Workload
from paceline.worker.step.prepare import prepare

_INDEX_HEADS, _INDEX_SIZE = 32, 128


class LatentProblem:
    """Random queries over a random cache."""

    def __init__(self, workload: Workload, heads: LatentHeads, dtype: torch.dtype, device: torch.device) -> None:
        def random(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=dtype, device=device)

        (tables, scratch), num_tokens = workload.place(device), workload.shape.num_tokens
        prepare.torch_form(tables, scratch, workload.shape)
        sizes = [heads.key_size, _INDEX_SIZE]
        pages = random(workload.num_blocks + 1, workload.block_size * sum(sizes))
        memory = LayerMemory(pages.view(torch.uint8), tables.block_tables[0][0])
        self._cache, self._index_cache = KeyCache.over(memory, sizes, workload.block_size, dtype)
        self._index_cache.vectors.round_()  # whole numbers give every form the same scores, and so the same choice
        index_vectors, index_weights = random(num_tokens, _INDEX_HEADS, _INDEX_SIZE), random(num_tokens, _INDEX_HEADS)
        self._index_queries = IndexQueries(index_vectors.round(), index_weights.round(), _INDEX_HEADS)
        self._resting, self._turning_queries = (
            random(num_tokens, heads.num_queries, size) for size in (heads.resting_size, heads.rope_size)
        )
        self._up = random(heads.num_queries, heads.resting_size + heads.value_size, heads.latent_size)
        self._up *= heads.latent_size**-0.5
        self._keys = random(num_tokens, heads.key_size)
        rotations = random(workload.max_len, heads.rope_size).float().cos()
        self._turning = KeyTurning(random(heads.latent_size), None, 1e-6, heads.latent_size, True, rotations)
        self._batch = Batch(scratch.rows, scratch.tokens, workload.shape)
        self._capacity = workload.capacity(device)
        self._kind = Kind(heads, 0, dtype, dtype, workload.block_size)

    def run(self, launch: Launcher) -> Tensor:
        """Stores the step's keys, selects if the heads do, and attends."""
        heads, batch, selected = self._kind.heads, self._batch, None
        core = LatentCore(launch, self._kind, self._capacity)
        core.begin_step(batch)
        turned = turn_and_store(launch, self._turning_queries, self._keys, self._turning, batch.tokens, self._cache)
        if heads.num_selected:
            selected = batch.tokens.slots.new_zeros((len(turned), heads.num_selected))
            select(launch, self._index_queries, self._index_cache, batch, selected)
        return core(HeadQueries(self._resting, turned), self._up, self._cache, selected)
