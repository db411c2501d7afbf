"""Brings one rank from a device to readiness: load, size the cache, compile, capture. Ranks agree at each stage."""

import logging
import os
from dataclasses import replace

import torch

from paceline.attention.architectures import Architecture, detect
from paceline.attention.batch import Prefill, Shape
from paceline.attention.launcher import Launcher
from paceline.attention.tuning import tuned
from paceline.config import EngineConfig
from paceline.protocol import EngineInfo, PromptScoring
from paceline.worker.checkpoint import read_model, weight_files
from paceline.worker.collectives import Collectives
from paceline.worker.graphs import MAX_CAPTURED_TOKENS, Graphs
from paceline.worker.logprobs import CHUNK_ROWS, score_prompt
from paceline.worker.models.rope import context_limit
from paceline.worker.models.spec import ModelSpec
from paceline.worker.stepper import Stepper
from paceline.worker.tensors import FileTensors, RandomTensors

logger = logging.getLogger(__name__)

GIB = 2**30
_CPU_CACHE_BYTES = GIB
_CONTEXT_BYTES = GIB // 2  # the runtime's and the libraries' own, which torch does not see
_GRAPH_BYTES = GIB // 2  # what the driver keeps for the graphs themselves, and the allocator's rounding


def start(config: EngineConfig, collectives: Collectives) -> tuple[Stepper, Graphs, Launcher, EngineInfo]:
    device = collectives.device
    on_gpu = device.type != "cpu"
    launch = open_launcher(config, collectives)
    spec, wanted_len = choose_context(config, read_model(config))
    dtype = choose_dtype(config, spec, launch.architecture)
    group_size = spec.num_heads // spec.num_kv_heads
    launch.architecture = tuned(
        launch.architecture, dtype, config.kv_cache_dtype, spec.head_size, group_size, collectives.exchange
    )
    held_at_first = _held_bytes() if on_gpu else 0  # by other engines of this process
    tensors = RandomTensors(dtype, device) if config.load_format == "dummy" else FileTensors(weight_files(config))
    stepper = Stepper(config, spec, tensors, dtype, wanted_len, launch, collectives)
    graphs = Graphs(config, stepper)

    cache_bytes = _CPU_CACHE_BYTES
    if on_gpu:
        stepper.allocate_cache(1)
        with launch.compiling():
            _run_every_variant(stepper, wanted_len)
        cache_bytes = _gpu_cache_bytes(config, stepper, wanted_len, held_at_first)
    most_blocks = config.num_slots * -(-wanted_len // config.block_size)
    num_blocks = config.num_gpu_blocks_override or min(cache_bytes // stepper.block_bytes, most_blocks)
    num_blocks = min(collectives.exchange(num_blocks))
    max_model_len = _fit_context(config, wanted_len, num_blocks, warn=collectives.rank == 0)
    try:
        stepper.allocate_cache(num_blocks)
    except torch.OutOfMemoryError:
        size = num_blocks * stepper.block_bytes / GIB
        raise ValueError(f"a KV cache of {num_blocks} blocks ({size:.1f} GiB) does not fit on the device") from None
    if on_gpu:
        _run_every_variant(stepper, wanted_len)  # again: on AMD a large cache selects other binaries
        for piece in graphs.pieces().values():  # the BLAS and the collectives prepare each size on first use
            piece()
        if not config.enforce_eager:
            graphs.capture(collectives)

    description = (
        f"{collectives.size} x {launch.architecture.name}, {str(dtype).removeprefix('torch.')}, "
        f"{stepper.attention.description}, {f'{len(graphs)} graphs' if graphs else 'eager'}, "
        f"a cache of {num_blocks * config.block_size:,} tokens"
    )
    info = EngineInfo(spec.vocab_size, list(spec.eos_token_ids), max_model_len, num_blocks, description)
    return stepper, graphs, launch, info


def open_launcher(config: EngineConfig, collectives: Collectives) -> Launcher:
    device, architecture = collectives.device, detect(collectives.device)
    if len(set(names := collectives.exchange(architecture.name))) > 1:
        raise ValueError(f"the ranks of one group need GPUs of one architecture, but they have {', '.join(names)}")
    if device.type != "cpu":
        return Launcher(architecture, torch.cuda.get_device_properties(device).multi_processor_count)
    if config.attention_backend == "triton" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError("attention_backend='triton' needs a GPU, or Triton's interpreter (TRITON_INTERPRET=1)")
    return Launcher(architecture, num_compute_units=2)


def choose_dtype(config: EngineConfig, spec: ModelSpec, architecture: Architecture) -> torch.dtype:
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    return torch.float16 if spec.dtype == "float16" and architecture.dtype == torch.bfloat16 else architecture.dtype


def choose_context(config: EngineConfig, spec: ModelSpec) -> tuple[ModelSpec, int]:
    limit, why = context_limit(spec), "the model's limit"
    if config.disable_sliding_window and any(spec.windows):
        limit, why = min(limit, *filter(None, spec.windows)), "the limit with disable_sliding_window"
        spec = replace(spec, windows=())
    if (config.max_model_len or 0) > limit:
        raise ValueError(f"max_model_len is {config.max_model_len}, but {why} is {limit}")
    # Dynamic scaling changes every position's rotation, so it applies only to a context that was asked for.
    stretches_on_demand = spec.rope is not None and spec.rope.rope_parameters.get("rope_type") == "dynamic"
    return spec, config.max_model_len or (min(limit, spec.max_positions) if stretches_on_demand else limit)


def _fit_context(config: EngineConfig, wanted_len: int, num_blocks: int, warn: bool) -> int:
    """A context that the cache holds, so that any valid request can run to its end, if need be alone."""
    capacity = max(num_blocks, 0) * config.block_size
    if capacity >= wanted_len:
        return wanted_len
    remedy = "raise gpu_memory_utilization, num_gpu_blocks_override or tensor_parallel_size"
    if capacity < 2:
        raise ValueError(f"the model leaves no memory for a KV cache: {remedy}")
    if config.max_model_len:
        raise ValueError(
            f"max_model_len is {wanted_len}, but the KV cache holds {capacity} tokens: lower it, or {remedy}"
        )
    if warn:
        logger.warning("max_model_len drops from %d to %d, which is what the KV cache holds", wanted_len, capacity)
    return capacity


def _run_every_variant(stepper: Stepper, max_model_len: int) -> None:
    """Launches every kernel variant once. With no plan applied, all rows are inert."""
    stepper.run_every_size()
    for power in range(CHUNK_ROWS.bit_length()):
        count = min(2**power, max_model_len, stepper.max_tokens)
        score_prompt(stepper, PromptScoring(0, 0, count, 0), slot=0, first_token=0)
    stepper.attention.warm_up()


def _gpu_cache_bytes(config: EngineConfig, stepper: Stepper, max_model_len: int, held_at_first: int) -> int:
    """What `gpu_memory_utilization` leaves after the largest step that the settings allow."""
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()
    count, num_top = min(stepper.max_tokens, max_model_len), min(config.max_logprobs, stepper.tables.vocab_size)
    prefill = Prefill(0, count, max_model_len - count)
    stepper.forward(Shape(stepper.max_tokens, 1, True, decode_contexts=(max_model_len,), prefills=(prefill,)))
    forward_bytes = torch.cuda.max_memory_allocated() - resting
    stepper.finish(config.num_slots, 1)
    score_prompt(stepper, PromptScoring(0, 0, min(count, 2 * CHUNK_ROWS), num_top), slot=0, first_token=0)
    working_bytes = torch.cuda.max_memory_allocated() - resting
    # Graphs keep a pool of their own: a shorter forward pass, or the sampler's float32 scores.
    pool_bytes = max(forward_bytes * min(1, MAX_CAPTURED_TOKENS / stepper.max_tokens), 4 * stepper.logits.numel())

    held = _held_bytes() - held_at_first
    free, total = torch.cuda.mem_get_info()  # less is free than the share allows if others use the device
    room = min(config.gpu_memory_utilization * total - held - _CONTEXT_BYTES, free - 0.02 * total)
    return int(room - 1.25 * working_bytes - pool_bytes - _GRAPH_BYTES)


def _held_bytes() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()
