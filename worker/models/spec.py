"""A model as plain data: its sizes, its variations on the one decoder, and where its tensors are stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Activation = Literal["silu", "relu", "gelu", "gelu_tanh"]
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Source(NamedTuple):
    """A module of the checkpoint, without a leading "model." or the like. `{layer}` and `{expert}` are filled in."""

    name: str
    offset: int = 0  # its first output row, where several are stored as one
    total: int | None = None  # the output rows of them all
    transposed: bool = False


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """Experts that take the place of the MLP in some layers."""

    layers: frozenset[int]
    num_experts: int
    per_token: int
    intermediate_size: int
    renormalize: bool

    def __post_init__(self) -> None:
        if not 1 <= self.per_token <= self.num_experts:
            raise ValueError(f"a token cannot use {self.per_token} of {self.num_experts} experts")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A part exists if `sources` names it.

    The model's own: embedding, positions, project_in, final_norm, project_out, head (else tied to the embedding).
    Each layer's: attention_norm, query, key, value, query_norm, key_norm, output, output_norm, mlp_norm, gate, up,
    down, down_norm. A layer of the mixture has router, expert_gate, expert_up and expert_down for gate, up and down.
    """

    sources: Mapping[str, Source]
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    max_positions: int
    activation: Activation
    norm_eps: float
    layer_norm: bool = False  # rather than RMS
    norm_after: bool = False  # of the residual sum, rather than of a block's input
    norm_offset: float = 0.0  # added to every norm's weights
    biased: frozenset[str] = frozenset()  # the linear parts that have a bias
    rope: Any = None  # the transformers config whose `rope_parameters` apply
    rope_kinds: tuple[str, ...] = ()  # for each layer, its key in `rope_parameters`, if there are several sets
    rope_fraction: float = 1.0  # of a head's dimensions, the first ones, that turn
    rope_interleaved: bool = False  # a dimension turns with its neighbour, rather than with the other half
    windows: tuple[int, ...] = ()  # for each layer; 0 or absent is none
    attention_scale: float | None = None
    attention_softcap: float = 0.0  # 0 is none
    logit_softcap: float = 0.0
    embedding_size: int | None = None
    embedding_scale: float = 1.0
    mixture: Mixture | None = None
    eos_token_ids: tuple[int, ...] = ()
    dtype: str = "float32"
    quantized: bool = False  # some of its matrices are stored in fp8
    fp8_block: tuple[int, int] | None = None  # the rows and columns that share a scale

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"{self.num_heads} query heads cannot share {self.num_kv_heads} KV heads evenly")
        if self.head_size > 256 or self.head_size % 2:
            raise ValueError(f"a head size of {self.head_size} is not supported: it must be even and at most 256")
        if not 0 < self.rope_size <= self.head_size or self.rope_size % 2:
            raise ValueError(f"RoPE cannot turn {self.rope_size} of a head's {self.head_size} dimensions")

    @property
    def rope_size(self) -> int:
        return int(self.head_size * self.rope_fraction)


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def fused_qkv(name: str, spec: ModelSpec) -> dict[str, Source]:
    """The sources of queries, keys and values that are stored as one module, in that order."""
    queries, keys = spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size
    offsets = {"query": 0, "key": queries, "value": queries + keys}
    return {part: Source(name, offset, queries + 2 * keys) for part, offset in offsets.items()}


def fused_gate_up(name: str, spec: ModelSpec) -> dict[str, Source]:
    size = spec.intermediate_size
    return {"gate": Source(name, 0, 2 * size), "up": Source(name, size, 2 * size)}
