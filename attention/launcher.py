"""The one door through which every Triton kernel is launched, so that all can be compiled ahead and counted."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from paceline.attention.architectures import Architecture, Tile


class Launcher:
    """Every kernel takes the constant `PDL`, and calls `await_inputs(PDL)` before it touches what others write."""

    def __init__(self, architecture: Architecture, num_compute_units: int) -> None:
        self.architecture = architecture
        self.num_compute_units = num_compute_units
        self._variants: set[int] = set()
        self._compiling: dict[Any, Any] | None = None

    @property
    def num_variants(self) -> int:
        """Distinct binaries launched so far. If it grows after warm-up, something was compiled on the step path."""
        return len(self._variants)

    def readable(self, values: Tensor) -> Tensor:
        """Weights or a cache, as a kernel takes them: fp8 as its bytes, if the chip does not have the format."""
        return values.view(torch.int8) if values.itemsize == 1 and self.architecture.fp8 is None else values

    def __call__(
        self, kernel: Any, grid: tuple[int, ...], *arguments: Any, tile: Tile | None = None, **keywords: Any
    ) -> None:
        """`keywords` are the kernel's constants and launch options; a `tile` adds its own options."""
        keywords["PDL"] = self.architecture.dependent_launch
        if self.architecture.dependent_launch:
            keywords["launch_pdl"] = True
        if tile is not None:
            keywords.update(num_warps=tile.num_warps, num_stages=tile.num_stages)
            if tile.waves_per_eu:
                keywords["waves_per_eu"] = tile.waves_per_eu
        self.run(kernel, grid, arguments, keywords)

    def run(self, kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if self._compiling is None:
            self._variants.add(id(kernel[grid](*arguments, **keywords)))
        elif (key := (kernel, *keywords.items(), *(each is None for each in arguments))) not in self._compiling:
            self._compiling[key] = kernel.warmup(*arguments, grid=grid, **keywords)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Inside the block, launches only compile, on all cores."""
        import triton
        from triton.compiler import CompiledKernel

        self._compiling = {}
        try:
            with ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0)))) as pool:
                with triton.AsyncCompileMode(pool):
                    yield
                # Some versions of Triton also run a C compiler once for each signature. This fills its cache.
                stub = triton.runtime.driver.active.launcher_cls
                kernels = [
                    each if isinstance(each, CompiledKernel) else each.result() for each in self._compiling.values()
                ]
                list(pool.map(lambda kernel: stub(kernel.src, kernel.metadata), kernels))
        finally:
            self._compiling = None
