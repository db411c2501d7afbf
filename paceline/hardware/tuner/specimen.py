"""What is measured: the first few layers of a model, as rank 0 holds them, with random weights."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import msgspec
import torch
from torch import Tensor

from paceline.checkpoint.description import read_model
from paceline.config import EngineConfig
from paceline.device.chips import Backend
from paceline.device.launcher import Launcher
from paceline.device.tuning import Key, Settings
from paceline.hardware.workloads import Row, Workload
from paceline.worker.collectives import Collectives
from paceline.worker.context import choose_context
from paceline.worker.rank import Rank
from paceline.worker.startup import choose_dtype, model_key
from paceline.worker.step.stepper import Stepper
from paceline.worker.tensors import RandomTensors

Phase = Literal["decode", "prefill"]
PHASES: tuple[Phase, ...] = ("decode", "prefill")
_NUM_LAYERS = 4  # whose weights outgrow a GPU's caches, as a whole model's do
_MAX_CONTEXT = 4096


class Specimen:
    def __init__(self, config: EngineConfig, device: torch.device, launch: Launcher) -> None:
        spec = read_model(config)
        max_model_len = choose_context(config, spec)
        self.context = min(max_model_len, _MAX_CONTEXT)
        if self.context < 32:
            raise ValueError(f"a context of {max_model_len} tokens is too short to time: raise max_model_len")
        self.config = msgspec.structs.replace(
            config,
            max_num_seqs=min(config.num_slots, 64),
            max_num_batched_tokens=_MAX_CONTEXT,
            load_format="dummy",  # which puts random matrices into the checkpoint's format
        )
        self.spec = replace(spec, layers=spec.layers[:_NUM_LAYERS])
        self.dtype = choose_dtype(config, spec, launch.chip)
        self.key = model_key(config, spec, launch.chip)
        self.device = device
        self.launch = launch
        self.captures = device.type != "cpu" and not config.enforce_eager
        self.workloads = _workloads(self.context, self.config.num_slots, config.block_size)

    def stepper(
        self, launch: Launcher, backend: Backend | Literal["auto"], tunings: Mapping[Key, Settings] | None = None
    ) -> Stepper:
        """Its cache holds any one of the workloads."""
        config = msgspec.structs.replace(self.config, attention_backend=backend)
        tensors, alone = RandomTensors(self.dtype, self.device), _Alone(self.device, 0, config.tensor_parallel_size)
        stepper = Stepper(Rank(config, self.spec, tensors, self.dtype, self.context, launch, alone, tunings))
        sizes = [each.cache_blocks(stepper.layout.groups) for phase in PHASES for each in self.workloads[phase]]
        stepper.allocate_cache(max(sizes), self.context)
        return stepper


class _Alone(Collectives):
    """A rank whose peers are absent. They would cost every candidate the same."""

    def all_reduce(self, tensor: Tensor) -> None:
        pass

    def gather_columns(self, part: Tensor, out: Tensor) -> None:
        pass

    def swap_rows(self, part: Tensor, out: Tensor) -> None:
        pass


def _workloads(context: int, num_rows: int, block_size: int) -> dict[Phase, list[Workload]]:
    """A few long contexts and many uneven ones; a fresh prompt and a late chunk of one."""
    rows: dict[Phase, list[list[Row]]] = {
        "decode": [
            [Row(context - 2)] * min(num_rows, 4),
            [Row(context // 16 + index * 3 * context // (8 * num_rows)) for index in range(num_rows)],
        ],
        "prefill": [[Row(0, context // 2)], [Row(context * 3 // 4 - 1, context // 8)]],
    }
    return {phase: [Workload(each, block_size) for each in rows[phase]] for phase in PHASES}
