"""The device's side of a step: the model, the tables and the cache, and the two halves that graphs capture."""

from dataclasses import replace

import torch
from torch import Tensor

from paceline.attention.architectures import Architecture
from paceline.attention.batch import Heads, Prefill, Shape
from paceline.attention.dispatch import Attention
from paceline.attention.launcher import Launcher
from paceline.config import EngineConfig
from paceline.protocol import MAX_SPECULATIVE_TOKENS
from paceline.worker import fp8
from paceline.worker.collectives import Collectives
from paceline.worker.kernels import Kernels
from paceline.worker.kernels.operands import Scratch
from paceline.worker.models.decoder import Decoder
from paceline.worker.models.quantization import Precision
from paceline.worker.models.rope import rotation_tables
from paceline.worker.models.spec import ModelSpec
from paceline.worker.models.weights import WeightLoader
from paceline.worker.sharding import shard_of
from paceline.worker.tables import Tables
from paceline.worker.tensors import Tensors


class Stepper:
    """Nothing here waits for the device. It has no cache until `allocate_cache` is called."""

    def __init__(
        self,
        config: EngineConfig,
        spec: ModelSpec,
        tensors: Tensors,
        dtype: torch.dtype,
        max_model_len: int,
        launch: Launcher,
        collectives: Collectives,
    ) -> None:
        device, shard = collectives.device, shard_of(spec, collectives.rank, collectives.size)
        spec = replace(spec, windows=tuple(window if window < max_model_len else 0 for window in spec.windows))
        precision = _precision(config, spec, dtype, launch.architecture)
        weights = WeightLoader(spec, shard, tensors, precision, device).load(show_progress=collectives.rank == 0)
        num_speculative = min(MAX_SPECULATIVE_TOKENS, config.num_slots * (1 + config.num_draft_tokens))
        self.max_samples = max(config.num_slots, num_speculative)
        self.max_tokens = max(config.token_budget(max_model_len), self.max_samples)

        scale = spec.attention_scale or spec.head_size**-0.5
        heads = Heads(len(shard.query_heads), len(shard.kv_heads), spec.head_size, scale, spec.attention_softcap)
        forced = None if config.attention_backend == "auto" else config.attention_backend
        self.attention = Attention(launch, forced, heads, self.max_tokens, not any(spec.windows), dtype, device)
        self.tables = Tables(config.num_slots, max_model_len, config.block_size, spec.vocab_size, device)
        self.scratch = Scratch(self.tables, self.attention.partition, self.max_tokens, self.max_samples)
        self.hidden = torch.zeros(self.max_tokens, spec.hidden_size, dtype=dtype, device=device)
        self.logits = torch.zeros(self.max_samples, len(shard.vocab) * collectives.size, dtype=dtype, device=device)

        self._kernels = Kernels(launch if launch.architecture.target != "cpu" or forced == "triton" else None)
        rotations = rotation_tables(spec, max_model_len, device)
        self.model = Decoder(spec, weights, rotations, self._kernels, self.attention, collectives)
        self._config = config
        self._num_layers = spec.num_layers
        self._block_shape = (heads.num_kv, config.block_size, heads.size)
        self._cache_dtype = precision.fp8_format if config.kv_cache_dtype == "fp8" else dtype
        self._caches: list[Tensor] = []

    @property
    def block_bytes(self) -> int:
        return 2 * self._num_layers * torch.Size(self._block_shape).numel() * self._cache_dtype.itemsize

    def allocate_cache(self, num_blocks: int) -> None:
        self._caches.clear()
        self._caches += [
            self.hidden.new_empty((2, num_blocks + 1, *self._block_shape), dtype=self._cache_dtype)
            for _ in range(self._num_layers)
        ]

    def forward(self, shape: Shape, num_samples: int | None = None) -> None:
        """Derives the batch from the tables and runs the model, to its end only for the samples if given."""
        if shape.tokens_per_row > 1 and (speculation := self._config.speculative_config):
            self._kernels.draft(self.tables, self.scratch, shape.num_tokens // shape.tokens_per_row, speculation)
        self._kernels.prepare(self.tables, self.scratch, shape, self._config.block_size)
        wanted = None if num_samples is None else self.scratch.sample_tokens[:num_samples]
        self.model.forward(self.scratch.batch, shape, self._caches, self.hidden[: shape.num_tokens], wanted)

    def run_every_size(self) -> None:
        """Inert steps that launch every variant which a step can: variants change only at a power of two."""
        for power in range((self.max_tokens - 1).bit_length() + 1):
            size = min(2**power, self.max_tokens)
            rows = min(size, self._config.num_slots)
            self.forward(Shape(size, rows, True, decode_contexts=(1,) * rows, prefills=(Prefill(0, 1, 0),)))
            if size < 2 * self._config.num_slots:
                self.finish(rows, 1)
        width = 1 + self._config.num_draft_tokens
        self.forward(Shape(width, width, tokens_per_row=width, decode_contexts=(1,) * width), num_samples=1)

    def finish(self, num_rows: int, tokens_per_row: int) -> None:
        """Draws the next tokens and advances the tables."""
        num_samples = num_rows * tokens_per_row
        logits = self.logits[:num_samples]
        self.model.logits(self.hidden.index_select(0, self.scratch.sample_tokens[:num_samples]), logits)
        self._kernels.sample(logits, self.tables, self.scratch)
        self._kernels.advance(self.tables, self.scratch, num_rows, tokens_per_row)


def _precision(config: EngineConfig, spec: ModelSpec, dtype: torch.dtype, architecture: Architecture) -> Precision:
    # What an fp8 checkpoint left in 16 bits, it left so on purpose. Random weights have no stored form.
    quantize = config.load_format == "dummy" if spec.quantized else config.quantization == "fp8"
    return Precision(dtype, architecture.fp8 or fp8.STANDARD, quantize, fp8_inputs=architecture.fp8 is not None)
