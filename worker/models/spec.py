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
    """A module of the checkpoint, without the leading "model." or "transformer."; `{layer}` is filled in."""

    name: str
    offset: int = 0  # its first output row, where several are stored as one
    total: int | None = None  # the output rows of them all
    transposed: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A part exists if `sources` names it.

    The model's own: embedding, positions, project_in, final_norm, project_out, head (else tied to the embedding).
    Each layer's: attention_norm, query, key, value, query_norm, key_norm, output, mlp_norm, gate, up, down.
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
    biased: frozenset[str] = frozenset()  # the linear parts that have a bias
    rope: Any = None  # the transformers config whose `rope_parameters` apply
    windows: tuple[int, ...] = ()  # for each layer; 0 or absent is none
    attention_scale: float | None = None
    embedding_size: int | None = None
    eos_token_ids: tuple[int, ...] = ()
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"{self.num_heads} query heads cannot share {self.num_kv_heads} KV heads evenly")
        if self.head_size > 256 or self.head_size % 2:
            raise ValueError(f"a head size of {self.head_size} is not supported: it must be even and at most 256")


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation {name!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
