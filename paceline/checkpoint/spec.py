"""A model as plain data: a list of layers, each made of parts, and where each part's tensors are stored."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from paceline.checkpoint.quantization import Scheme
from paceline.checkpoint.rope import RopeSpec

Activation = Literal["silu", "relu", "relu_squared", "gelu", "gelu_tanh", "quick_gelu", "sigmoid"]


class Source(NamedTuple):
    """A module of the checkpoint, without a leading "model." or the like. Its tensors are `weight` and `bias`."""

    name: str
    biased: bool = False
    offset: int = 0  # its first output row, where several are stored as one
    total: int | None = None  # the output rows of them all
    transposed: bool = False
    run: int = 0  # where the rows of several alternate: so many in a row are its own,
    period: int = 0  # and its next run begins so many rows after the last


class NormSpec(NamedTuple):
    name: str
    eps: float
    centered: bool = False  # a LayerNorm, with a bias, rather than an RMSNorm
    offset: float = 0.0  # added to the stored weights
    factor: float = 1.0  # then multiplies them
    tensor: str = "weight"


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    query: Source
    key: Source
    value: Source
    output: Source
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    softcap: float = 0.0  # 0 is none
    window: int = 0  # how many tokens a token sees, itself included; 0 is all
    rope: RopeSpec | None = None
    query_norm: NormSpec | None = None  # over each head, before RoPE
    key_norm: NormSpec | None = None
    norms_span_heads: bool = False  # they are over all heads together instead
    norms_values: bool = False  # as the keys are, but with no weights
    gate: Source | None = None  # its sigmoid multiplies the heads' outputs
    sinks: str | None = None  # a tensor with a score for each head, which takes part in the softmax but has no value
    input_size: int = 0  # 0 is the hidden size

    def __post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"{self.num_heads} query heads cannot share {self.num_kv_heads} KV heads evenly")
        if self.head_size > 512 or self.head_size % 2:
            raise ValueError(f"a head size of {self.head_size} is not supported: it must be even and at most 512")
        if self.rope and (not 0 < self.rope.size <= self.head_size or self.rope.size % 2):
            raise ValueError(f"RoPE cannot turn {self.rope.size} of a head's {self.head_size} dimensions")


class LowRank(NamedTuple):
    """A projection to a few dimensions, and their norm."""

    matrix: Source
    norm: NormSpec
    size: int


@dataclass(frozen=True, kw_only=True)
class IndexerSpec:
    """Scores the earlier tokens, with small heads that share one key."""

    query: Source  # from the compressed query
    key: Source
    head_weights: Source
    norm: NormSpec  # of the key
    num_heads: int
    size: int
    interleaved: bool  # of its RoPE, which is otherwise the attention's, and turns the first dimensions


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    """Attention whose keys and values all come from one latent vector, beside one key for all heads that RoPE turns."""

    query_down: LowRank | None
    query: Source  # for each head: `key_size` outputs, then those that turn
    latent_down: Source  # the latent vector, then the key that turns
    latent_norm: NormSpec
    latent_up: Source  # for each head: its key, then its value
    output: Source
    num_heads: int
    latent_size: int
    key_size: int
    value_size: int
    rope: RopeSpec
    scale: float
    num_selected: int = 0  # a token sees only so many, chosen by this layer's indexer or else the latest; 0 is all
    indexer: IndexerSpec | None = None

    def __post_init__(self) -> None:
        if self.latent_size > 512 or self.latent_size.bit_count() > 1:
            raise ValueError(f"a latent size of {self.latent_size} is not supported: it must be a power of 2 up to 512")


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    """A gated delta net. Each head of queries and keys serves an equal run of the heads of values."""

    query: Source
    key: Source
    value: Source
    gate: Source  # of the normed outputs
    strength: Source  # of each head's write
    decay: Source
    output: Source
    convolution: str  # this and the next two are tensors
    log_decay_rates: str
    decay_biases: str
    norm: NormSpec  # over each head
    gate_activation: Activation
    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    taps: int

    def __post_init__(self) -> None:
        if self.num_value_heads % self.num_key_heads:
            raise ValueError(f"{self.num_value_heads} value heads cannot share {self.num_key_heads} key heads evenly")
        if (size := max(self.key_size, self.value_size)) > 128:
            raise ValueError(f"a gated delta net with a head size of {size} is not supported: it must be at most 128")


@dataclass(frozen=True, kw_only=True)
class MambaSpec:
    """Mamba-2. Each group has one query (C) and one key (B), for an equal run of the heads."""

    query: Source
    key: Source
    value: Source
    gate: Source  # of the outputs, before their norm
    time_step: Source
    output: Source
    convolution: Source  # over values, keys and queries, in that order
    log_decay_rates: str  # this and the next two are tensors
    time_step_biases: str
    skips: str  # how much of its value each head adds to its output
    norm: NormSpec  # over each group
    num_heads: int
    num_groups: int
    head_size: int
    state_size: int
    taps: int

    def __post_init__(self) -> None:
        if self.num_heads % self.num_groups:
            raise ValueError(f"{self.num_heads} heads of Mamba-2 cannot form {self.num_groups} equal groups")
        if (size := max(self.head_size, self.state_size)) > 128:
            raise ValueError(f"Mamba-2 with a head or state size of {size} is not supported: it must be at most 128")


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    gate: Source | None  # its activated outputs multiply those of `up`; without it, those are activated
    up: Source
    down: Source
    size: int
    activation: Activation


@dataclass(frozen=True, kw_only=True)
class ExpertLayout:
    """One way to store a layer's experts. A name either has `{expert}` in it, or is a tensor that holds them all."""

    router: Source
    gate: Source | None
    up: Source
    down: Source
    choice_bias: str | None = None  # a tensor that shifts which experts are chosen, but not their shares


class RoutingSpec(NamedTuple):
    per_token: int
    renormalize: bool = True  # the chosen experts' shares sum to 1
    sigmoid: bool = False  # a share is the sigmoid of the expert's score, rather than its softmax
    scale: float = 1.0  # of the shares
    num_groups: int = 1  # equal runs of experts; a token chooses within those whose two best have the highest sum
    groups_per_token: int = 1
    by_best_alone: bool = False  # groups are ranked by their best expert instead


@dataclass(frozen=True, kw_only=True)
class MixtureSpec:
    """MLPs, of which each token uses the few that the router scores highest."""

    layouts: tuple[ExpertLayout, ...]  # the first that the checkpoint has counts
    num_experts: int
    size: int
    activation: Activation
    routing: RoutingSpec
    clamp: float = 0.0  # gates are cut off above it, and their partners on both sides; 0 is none
    up_offset: float = 0.0  # then added to the partners
    shared: MlpSpec | None = None  # every token uses it as well
    shared_gate: Source | None = None  # its one output's sigmoid is that MLP's share
    fine_scores: bool = False  # the router's scores are kept in float32, since 16 bits would change its choices
    share_factors: str | None = None  # a tensor with a factor for each expert's share
    router_norm: NormSpec | None = None  # these two are for inputs that the router and the experts norm differently
    expert_norm: NormSpec | None = None

    def __post_init__(self) -> None:
        per_token, num_groups, groups_per_token = (
            self.routing.per_token,
            self.routing.num_groups,
            self.routing.groups_per_token,
        )
        if not 1 <= groups_per_token <= num_groups or self.num_experts % num_groups:
            raise ValueError(
                f"a token cannot use {groups_per_token} of {num_groups} groups of {self.num_experts} experts"
            )
        if not 1 <= per_token <= (available := self.num_experts // num_groups * groups_per_token):
            raise ValueError(f"a token cannot use {per_token} of {available} experts")


class Branch(NamedTuple):
    part: MlpSpec | MixtureSpec
    input_norm: NormSpec | None
    output_norm: NormSpec


@dataclass(frozen=True)
class BranchesSpec:
    """The sum of two or more parts that take the same input."""

    branches: tuple[Branch, ...]


PartSpec = AttentionSpec | LatentSpec | DeltaNetSpec | MambaSpec | MlpSpec | MixtureSpec | BranchesSpec


class SublayerSpec(NamedTuple):
    """hidden = sum_scale * sum_norm(hidden + scale * output_norm(part(input_norm(hidden))))"""

    part: PartSpec
    input_norm: NormSpec | None = None
    output_norm: NormSpec | None = None
    sum_norm: NormSpec | None = None
    scale: float = 1.0  # only without an output norm
    sum_scale: str | None = None  # a tensor of one number


class LayerSpec(NamedTuple):
    mixer: SublayerSpec | None  # the part in which tokens see each other, and which therefore has a cache
    mlp: SublayerSpec | None

    @property
    def leans_on_earlier_layers(self) -> bool:
        """Whether it reads more of them than the hidden state, so that a pipeline stage cannot begin with it."""
        part = self.mixer and self.mixer.part
        return isinstance(part, LatentSpec) and bool(part.num_selected) and part.indexer is None


@dataclass(frozen=True, kw_only=True)
class EmbeddingSpec:
    tokens: Source
    size: int
    scale: float = 1.0
    projection: Source | None = None  # to the hidden size
    positions: Source | None = None  # learned ones


@dataclass(frozen=True, kw_only=True)
class HeadSpec:
    matrix: Source
    tied: bool  # the embedding serves as the matrix, unless the checkpoint stores another
    norm: NormSpec | None
    projection: Source | None = None  # to the embedding's size
    scale: float = 1.0  # of the logits
    softcap: float = 0.0  # 0 is none
    optional: bool = field(default=False, compare=False)  # a checkpoint for embeddings may lack the matrix


@dataclass(frozen=True, kw_only=True)
class PredictorSpec:
    """One layer over a model's hidden state and the embedding of the next token, each normed. It predicts one more."""

    layer: LayerSpec
    embedding_norm: NormSpec
    hidden_norm: NormSpec
    output_norm: NormSpec
    joint: Source | None = None  # makes one vector of the two. Without it the mixer takes both, and adds to the state
    norms_residual: bool = False  # it then adds to the normed state
    taps: tuple[int, ...] = ()  # the layers whose inputs `fusion` makes the state of; with none, it is the last one
    fusion: Source | None = None
    recycles_normed: bool = True  # for a further draft, its own output stands in for the state after `output_norm`
    num_tokens: int = 0  # of a head of its own; 0 if it shares the model's


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    embedding: EmbeddingSpec
    layers: tuple[LayerSpec, ...]
    head: HeadSpec
    vocab_size: int
    hidden_size: int
    longest_context: int
    default_context: int
    eos_token_ids: tuple[int, ...] = ()
    dtype: str = "float32"
    quantization: Scheme | None = None
    predictor: PredictorSpec | None = field(default=None, compare=False)  # where the family keeps one, if it is there

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [
            layer.mixer.part for layer in self.layers if layer.mixer and isinstance(layer.mixer.part, AttentionSpec)
        ]
