"""Records what the engine launches on a chip, by warming up real models that have no memory behind them."""

import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from paceline.checkpoint.description import describe
from paceline.checkpoint.spec import MixtureSpec
from paceline.config import EngineConfig, SpeculativeConfig
from paceline.device.chips import Chip
from paceline.device.launcher import Launcher
from paceline.worker.collectives import Collectives
from paceline.worker.layers.mixture import Mixture
from paceline.worker.rank import Rank
from paceline.worker.step.stepper import Stepper
from paceline.worker.tensors import EmptyTensors

_META = torch.device("meta")
_CONTEXT = 8192
# A layer's cache on either side of 2 GiB: below it, AMD's backend addresses a tensor with other instructions.
_SMALL_CACHE, _LARGE_CACHE = 2**28, 2**32
# Models share their sizes wherever they can, and so most of their binaries.
_SIZES = {"hidden_size": 4096, "vocab_size": 128256, "num_hidden_layers": 2, "max_position_embeddings": _CONTEXT}


class Case(NamedTuple):
    settings: dict[str, Any]  # a checkpoint's config.json
    cache_bytes: tuple[int, ...] = (_SMALL_CACHE, _LARGE_CACHE)
    options: dict[str, Any] = {}  # noqa: RUF012 (of the engine; never changed)


def _gated(model_type: str, head_size: int, **settings: Any) -> dict[str, Any]:
    heads = {"head_dim": head_size, "num_attention_heads": 4096 // head_size, "num_key_value_heads": 1024 // head_size}
    return {"model_type": model_type, "intermediate_size": 14336, **_SIZES, **heads, **settings}


_WINDOWED = {"use_sliding_window": True, "sliding_window": 4096, "max_window_layers": 1}  # the second layer only
_MANY_EXPERTS = _gated("qwen3_moe", 128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
_BLOCK_SCALES = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_NO_TOKENS = {"bos_token_id": None, "eos_token_id": None}
_HYBRID = _gated(
    "qwen3_next",
    256,
    layer_types=["linear_attention", "full_attention"],
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=768,
    shared_expert_intermediate_size=14336,
)
_GROUPED_EXPERTS = {"n_routed_experts": 256, "n_group": 8, "topk_group": 4, "moe_intermediate_size": 768}
_LATENT = {"model_type": "deepseek_v3", "intermediate_size": 14336, "num_attention_heads": 16, **_SIZES}
_MAMBA = _gated("nemotron_h", 128, hybrid_override_pattern="M*", mamba_num_heads=64)
_WIDE_HEADS = {"global_head_dim": 512, "layer_types": ["sliding_attention", "full_attention"]}
# Every kernel must be launched by one of these. The first ones are also compiled in the types that are not preferred.
_EVERY_DTYPE = [
    *(Case(_gated("llama", head_size), (_LARGE_CACHE,)) for head_size in (64, 128, 256)),
    Case(_HYBRID | {"mlp_only_layers": [0, 1]}, (_LARGE_CACHE,)),
    Case(_LATENT, (_LARGE_CACHE,)),
    Case(_gated("gemma4_text", 256, hidden_size_per_layer_input=0, **_WIDE_HEADS), (_LARGE_CACHE,)),
]
_PREFERRED_DTYPE = [
    *(Case(_gated("qwen3", head_size, **_WINDOWED)) for head_size in (64, 128, 256)),
    Case(_gated("llama", 128), options={"speculative_config": SpeculativeConfig()}),
    Case(_gated("gemma2", 256, query_pre_attn_scalar=256), (_LARGE_CACHE,)),  # caps its scores
    Case(_MANY_EXPERTS, (_LARGE_CACHE,)),
    Case(_gated("mixtral", 128, num_local_experts=16), (_LARGE_CACHE,)),  # its experts' weights exceed 2 GiB
    Case({"model_type": "gpt2", "num_attention_heads": 32, **_SIZES, "hidden_size": 2560}, (_LARGE_CACHE,)),
    Case(_HYBRID, (_SMALL_CACHE,), {"speculative_config": SpeculativeConfig()}),
    Case(_gated("gpt_oss", 64, intermediate_size=768, max_position_embeddings=131072), (_LARGE_CACHE,)),
    Case(_gated("glm4_moe", 128, **_GROUPED_EXPERTS), (_LARGE_CACHE,)),
    Case(_gated("minimax_m2", 128, num_local_experts=128, intermediate_size=768, **_NO_TOKENS), (_LARGE_CACHE,)),
    Case(_MAMBA, (_SMALL_CACHE,), {"speculative_config": SpeculativeConfig()}),
    Case(_LATENT | {"qk_nope_head_dim": 192, "v_head_dim": 256}, (_LARGE_CACHE,)),
    Case(_LATENT | {"model_type": "deepseek_v32", "num_attention_heads": 64}, (_SMALL_CACHE,)),
]
_FP8 = [
    Case(_LATENT, (_LARGE_CACHE,), {"kv_cache_dtype": "fp8"}),
    *(Case(_gated("llama", head_size), (_LARGE_CACHE,), {"kv_cache_dtype": "fp8"}) for head_size in (64, 128, 256)),
    Case(_gated("llama", 128), (_LARGE_CACHE,), {"quantization": "fp8"}),
    Case(_MANY_EXPERTS, (_LARGE_CACHE,), {"quantization": "fp8"}),
    Case(_gated("llama", 128, **_BLOCK_SCALES), (_LARGE_CACHE,)),
    Case(_MANY_EXPERTS | _BLOCK_SCALES, (_LARGE_CACHE,)),
]
_PACKED_SCHEMES = [
    {"quant_method": "awq", "bits": 4, "group_size": 128},
    {"quant_method": "gptq", "bits": 8, "group_size": 32},
    {"quant_method": "mxfp4"},
    {"quant_method": "modelopt", "quant_algo": "NVFP4"},
]
_PACKED = [Case(_MANY_EXPERTS | {"quantization_config": each}, (_LARGE_CACHE,)) for each in _PACKED_SCHEMES]
# With so many ranks, of which the last is recorded. That of the third has no expert.
_WHOLE_EXPERTS = [(_MANY_EXPERTS, 8), (_MANY_EXPERTS | _BLOCK_SCALES, 8), (_gated("mixtral", 128), 16)]


class Function(NamedTuple):
    """Stands for a Triton function, which cannot be sent to another process."""

    module: str
    name: str

    def resolve(self) -> Any:
        return getattr(importlib.import_module(self.module), self.name)


class Launch(NamedTuple):
    """All that selects a binary, in the form that Triton's compiler takes."""

    kernel: Function
    signature: dict[str, Any]
    constants: dict[tuple[int, ...], Any]
    attributes: dict[tuple[int, ...], Any]
    options: dict[str, Any]
    variant: str  # for people


def target_of(chip: Chip) -> Any:
    from triton.backends.compiler import GPUTarget

    name = chip.name if chip.target == "hip" else int(chip.name.removeprefix("sm"))
    return GPUTarget(chip.target, name, chip.wave_size)


def record_launches(chip: Chip, dtype: torch.dtype | None) -> list[Launch]:
    """The distinct launches in `dtype`, or else in the types that dtype="auto" can choose."""
    recorder = _Recorder(chip)
    if dtype is None:
        for case in _PREFERRED_DTYPE + _FP8 + _PACKED:
            _warm_up(recorder, case, chip.dtype)
        for settings, num_ranks in _WHOLE_EXPERTS:
            _mix_whole_experts(recorder, settings, num_ranks)
    for each in [dtype] if dtype else [chip.dtype, torch.float16]:
        for case in _EVERY_DTYPE:
            _warm_up(recorder, case, each)
    return list(recorder.binder.launches.values())


def _warm_up(recorder: Launcher, case: Case, dtype: torch.dtype) -> None:
    config, spec = EngineConfig(model="none", load_format="dummy", **case.options), describe(case.settings, {})
    stepper = Stepper(Rank(config, spec, EmptyTensors(), dtype, _CONTEXT, recorder, Collectives(_META)))
    for size in case.cache_bytes:
        stepper.allocate_cache(size * len(spec.layers) // stepper.layout.block_bytes, _CONTEXT)
        stepper.run_every_size()
        stepper.warm_up_mixers(_CONTEXT)


def _mix_whole_experts(recorder: Launcher, settings: dict[str, Any], num_ranks: int) -> None:
    """The mixture alone, since the other parts have no variant of their own for it."""
    config, spec = EngineConfig(model="none", load_format="dummy", enable_expert_parallel=True), describe(settings, {})
    dtype, last, mlp = recorder.chip.dtype, Collectives(_META, num_ranks - 1, num_ranks), spec.layers[-1].mlp
    assert mlp and isinstance(mlp.part, MixtureSpec)
    mixture = Mixture(mlp.part, Rank(config, spec, EmptyTensors(), dtype, _CONTEXT, recorder, last))
    for power in range(_CONTEXT.bit_length()):
        hidden = torch.empty(2**power, spec.hidden_size, dtype=dtype, device=_META)
        mixture.finish(hidden, hidden, accumulate=False)


class Binder:
    """Follows `JITFunction.run` up to the compiler, with the target's backend in place of the active driver's."""

    def __init__(self, chip: Chip) -> None:
        from triton.compiler import make_backend

        self.launches: dict[Any, Launch] = {}
        self._backend = make_backend(target_of(chip))
        self._binders: dict[Any, Any] = {}

    def bind(self, kernel: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Launch:
        """The same object for all calls that select the same binary."""
        from triton.runtime.jit import create_function_from_signature

        if kernel not in self._binders:
            self._binders[kernel] = create_function_from_signature(kernel.signature, kernel.params, self._backend)
        bound, specialization, options = self._binders[kernel](*arguments, **keywords)
        if (key := (kernel, *specialization, *options.items())) not in self.launches:
            _, signature, constants, attributes = kernel._pack_args(
                self._backend, keywords, bound, specialization, options
            )
            constants = {path: _portable(value) for path, value in constants.items()}
            variant = _variant(bound, options)
            self.launches[key] = Launch(_portable(kernel), signature, constants, attributes, options, variant)
        return self.launches[key]


class _Recorder(Launcher):
    def __init__(self, chip: Chip) -> None:
        super().__init__(chip, num_compute_units=128)
        self.binder = Binder(chip)

    def run(self, kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.binder.bind(kernel, arguments, keywords)


def _portable(constant: Any) -> Any:
    value = getattr(constant, "value", constant)
    return Function(value.module, value.__name__) if callable(value) else value


def _variant(bound: dict[str, Any], options: dict[str, Any]) -> str:
    """The types of the tensors, and the constants that are set."""
    operands: list[tuple[str, Any]] = []
    for name, argument in bound.items():
        if hasattr(argument, "_asdict"):
            operands += [(field.upper(), _portable(each)) for field, each in argument._asdict().items()]
        elif name.isupper() or isinstance(argument, Tensor):
            operands.append((name, argument))
    tensors = [each for _, each in operands if isinstance(each, Tensor)]
    narrow = {str(each.dtype).removeprefix("torch.") for each in tensors if each.itemsize < 4}
    large = ["over-2GiB"] if any(each.untyped_storage().size() >= 2**31 for each in tensors) else []
    settings = (
        f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in [*operands, *options.items()]
        if isinstance(value, int | float | str) and value
    )
    return " ".join([*sorted(narrow), *large, *settings])
