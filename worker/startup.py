"""Brings one rank from a device to readiness: load, size the cache, compile, capture. Ranks agree at each stage."""

import importlib
import logging
import os
from itertools import chain

import psutil
import torch

from paceline.attention.batch import Prefill, Shape
from paceline.checkpoint.description import read_model
from paceline.checkpoint.drafts import read_draft
from paceline.checkpoint.leftovers import of_stage, require_harmless
from paceline.checkpoint.spec import ModelSpec
from paceline.config import EngineConfig
from paceline.device.chip_changes import changed
from paceline.device.chips import CHIPS, Chip, detect
from paceline.device.launcher import Launcher
from paceline.device.tuning_file import ModelKey, agreed_tunings
from paceline.device.versions import untested
from paceline.protocol import EngineInfo, PromptScoring
from paceline.worker.collectives import Collectives
from paceline.worker.context import CacheSizer, choose_context
from paceline.worker.links import SENDS_IN_FLIGHT
from paceline.worker.model import Model
from paceline.worker.partition import partition
from paceline.worker.rank import Rank
from paceline.worker.residence import Residence
from paceline.worker.step.graphs import MAX_CAPTURED_TOKENS, Graphs
from paceline.worker.step.logprobs import CHUNK_ROWS, score_prompt
from paceline.worker.step.stepper import Stepper
from paceline.worker.tensors import open_tensors

logger = logging.getLogger(__name__)

GIB = 2**30
_CPU_CACHE_BYTES = GIB
_CONTEXT_BYTES = GIB // 2  # the runtime's and the libraries' own, which torch does not see
_GRAPH_BYTES = GIB // 2  # what the driver keeps for the graphs themselves, and the allocator's rounding
_HOST_BYTES = 4 * GIB  # the least that an integrated GPU leaves to the host


def start(config: EngineConfig, collectives: Collectives) -> tuple[Stepper, Graphs, Residence, Launcher, EngineInfo]:
    """Steps belong on the stream that is current afterwards, which a failed capture replaces."""
    device = collectives.device
    on_gpu = device.type != "cpu"
    launch = open_launcher(config, collectives)
    spec = read_model(config)
    wanted_len, dtype = choose_context(config, spec), choose_dtype(config, spec, launch.chip)
    tunings = agreed_tunings(launch.chip, collectives.exchange)
    if changes := tunings.models and tunings.models.get(model_key(config, spec, launch.chip)):
        launch = launch.with_chip(changed(launch.chip, changes))
    held_at_first = _held_bytes() if on_gpu else 0  # by other engines of this process
    stages, draft = partition(config, spec, dtype), read_draft(config, spec, wanted_len)
    tensors = open_tensors(config, dtype, device)
    rank = Rank(config, spec, tensors, dtype, wanted_len, launch, collectives, tunings.attention)
    stepper = Stepper(rank, stages[collectives.stage], draft)
    require_harmless(of_stage(tensors.unread, spec, stepper.model.layers), spec)
    graphs = Graphs(config, stepper)
    residence = Residence(rank, tensors, stepper, graphs)

    cache_bytes, layout = _CPU_CACHE_BYTES, stepper.layout
    if on_gpu:
        stepper.allocate_cache(1, wanted_len)
        with launch.compiling():
            _run_every_variant(stepper, wanted_len)
        cache_bytes = _gpu_cache_bytes(config, stepper, wanted_len, held_at_first)
        cache_bytes -= SENDS_IN_FLIGHT * stepper.hidden.nbytes if collectives.links else 0
    sizer = CacheSizer(config, layout.groups, wanted_len)
    num_blocks = config.num_gpu_blocks_override or min(cache_bytes // layout.block_bytes, sizer.most_blocks)
    num_blocks = min(collectives.exchange(num_blocks))
    max_model_len = sizer.fit_context(num_blocks, warn=collectives.world_rank == 0)
    try:
        stepper.allocate_cache(num_blocks, max_model_len)
    except torch.OutOfMemoryError:
        size = num_blocks * layout.block_bytes / GIB
        raise ValueError(f"a KV cache of {num_blocks} blocks ({size:.1f} GiB) does not fit on the device") from None
    if on_gpu:
        _run_every_variant(stepper, max_model_len)  # again: on AMD a large cache selects other binaries
        graphs.warm_up()
        if not config.enforce_eager:
            graphs.capture(collectives)

    cores, adaptable, generates = _survey(stepper.model, collectives)
    split = f" in stages of {' + '.join(str(len(each)) for each in stages)} layers" if len(stages) > 1 else ""
    backends = "; ".join([*cores, "tiles measured by paceline tune"] if changes else cores)
    description = (
        f"{len(stages) * collectives.size} x {launch.chip.name}{split}, {str(dtype).removeprefix('torch.')}, "
        f"{backends}, {f'{len(graphs)} graphs' if graphs else 'eager'}, {sizer.describe(num_blocks, max_model_len)}"
    )
    eos_ids = list(spec.eos_token_ids)
    info = EngineInfo(
        spec.vocab_size, eos_ids, max_model_len, num_blocks, description, layout.groups, adaptable, generates
    )
    return stepper, graphs, residence, launch, info


def _survey(model: Model, collectives: Collectives) -> tuple[list[str], dict[str, tuple[int, int]], bool]:
    """Of all stages: the descriptions of the cores, the modules that take adapters, and whether there is a head."""
    cores = collectives.exchange([core.description for core in model.cores])
    shapes = collectives.exchange(model.adapters.shapes if model.adapters else {})
    adaptable = {name: (outputs, inputs) for each in shapes for name, (outputs, inputs) in each.items()}
    has_head = any(collectives.exchange(bool(model.head and not model.head.is_missing)))
    return list(dict.fromkeys(chain(*cores))), adaptable, has_head


def open_launcher(config: EngineConfig, collectives: Collectives) -> Launcher:
    device, chip = collectives.device, detect(collectives.device)
    if len(set(names := collectives.exchange(chip.name))) > 1:
        raise ValueError(
            f"the ranks of one group need GPUs of one kind, but they have {', '.join(names)}: "
            "start each Ray node with HIP_VISIBLE_DEVICES or CUDA_VISIBLE_DEVICES set to its cards of one kind"
        )
    if collectives.world_rank == 0:
        _warn_of_the_untried(chip, on_gpu=device.type != "cpu")
    if device.type != "cpu":
        return Launcher(chip, torch.cuda.get_device_properties(device).multi_processor_count)
    if config.attention_backend == "triton" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError("attention_backend='triton' needs a GPU, or Triton's interpreter (TRITON_INTERPRET=1)")
    return Launcher(chip, num_compute_units=2, runs_triton=config.attention_backend == "triton")


def choose_dtype(config: EngineConfig, spec: ModelSpec, chip: Chip) -> torch.dtype:
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    return torch.float16 if spec.dtype == "float16" and chip.dtype == torch.bfloat16 else chip.dtype


def model_key(config: EngineConfig, spec: ModelSpec, chip: Chip) -> ModelKey:
    import triton

    return ModelKey(
        chip=chip.name,
        triton=triton.__version__,
        dtype=str(choose_dtype(config, spec, chip)).removeprefix("torch."),
        quantized=bool(config.quantization or spec.quantization),
        tensor_parallel_size=config.tensor_parallel_size,
        num_layers=len(spec.layers),
        hidden_size=spec.hidden_size,
        vocab_size=spec.vocab_size,
    )


def _warn_of_the_untried(chip: Chip, on_gpu: bool) -> None:
    if chip.name not in CHIPS:
        logger.warning("%s is not in the table of chips, so it gets its family's cautious settings", chip.name)
    packages = ("torch", "triton") if on_gpu else ("torch",)
    for sentence in untested({name: importlib.import_module(name).__version__ for name in packages}):
        logger.warning("%s: run `paceline doctor` before you rely on it", sentence)


def _run_every_variant(stepper: Stepper, max_model_len: int) -> None:
    """Launches every kernel variant once. With no plan applied, all rows are inert."""
    stepper.run_every_size()
    for power in range(CHUNK_ROWS.bit_length() if stepper.model.head else 0):
        count = min(2**power, max_model_len, stepper.max_tokens)
        score_prompt(stepper, PromptScoring(0, 0, count, 0), slot=0, first_token=0)
    stepper.warm_up_mixers(max_model_len)


def _gpu_cache_bytes(config: EngineConfig, stepper: Stepper, max_model_len: int, held_at_first: int) -> int:
    """What `gpu_memory_utilization` leaves after the largest step that the settings allow."""
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()
    count, num_top = min(stepper.max_tokens, max_model_len), min(config.max_logprobs, stepper.tables.vocab_size)
    prefill = Prefill(0, 0, count, max_model_len - count)
    stepper.forward(shape := Shape(stepper.max_tokens, 1, True, decode_contexts=(max_model_len,), prefills=(prefill,)))
    stepper.drafter.follow(shape)
    forward_bytes = torch.cuda.max_memory_allocated() - resting
    stepper.finish(config.num_slots, 1)
    if stepper.model.head:
        score_prompt(stepper, PromptScoring(0, 0, min(count, 2 * CHUNK_ROWS), num_top), slot=0, first_token=0)
    working_bytes = torch.cuda.max_memory_allocated() - resting
    # Graphs keep a pool of their own: a shorter forward pass, or the sampler's float32 scores.
    pool_bytes = max(forward_bytes * min(1, MAX_CAPTURED_TOKENS / stepper.max_tokens), 4 * stepper.logits.numel())

    held = _held_bytes() - held_at_first
    free, total = torch.cuda.mem_get_info()  # less is free than the share allows if others use the device
    room = min(config.gpu_memory_utilization * total - held - _CONTEXT_BYTES, free - 0.02 * total)
    if torch.cuda.get_device_properties(stepper.hidden.device).is_integrated:
        room = min(room, _spare_host_bytes(config))
    return int(room - 1.25 * working_bytes - pool_bytes - _GRAPH_BYTES)


def _spare_host_bytes(config: EngineConfig) -> float:
    """An integrated GPU reports memory as free that the host is using. All such GPUs of a host draw on what is left."""
    memory = psutil.virtual_memory()
    kept = max(_HOST_BYTES, (1 - config.gpu_memory_utilization) * memory.total)
    return (memory.available - kept) / torch.cuda.device_count()


def _held_bytes() -> int:
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()
