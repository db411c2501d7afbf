"""Every message between the front end, the driver and the workers.

    front end ──Request──▶ driver ──Plan──▶ workers
              ◀──Output───        ◀──StepResult──

A plan with constrained rows is followed by its Masks. While no plan is in flight, the driver may instead send a
Command, which an Outcome answers.

All arrays are one-dimensional int32. Messages travel as MessagePack, never as pickles.
"""

from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from paceline.cache_groups import CacheGroup, FullGroup
from paceline.sampling_params import SamplingParams

MAX_STOP_IDS = 128
MAX_SPECULATIVE_TOKENS = 128  # beyond this a step is no longer bound by memory, and drafts stop being free
NO_TOKEN = -1
RUNNING, STOPPED, EXHAUSTED = 0, 1, 2  # a slot's status; the last two are the finish reasons "stop" and "length"


class EngineInfo(Struct, frozen=True):
    """What the workers found and settled on at start-up."""

    vocab_size: int
    eos_token_ids: list[int]
    max_model_len: int
    num_blocks: int  # each is the memory of `block_size` tokens in all attention layers
    description: str  # the device, the attention backends and why they were chosen
    cache_groups: tuple[CacheGroup, ...] = (FullGroup(),)
    adaptable: dict[str, tuple[int, int]] = {}  # the outputs and the inputs of each module that takes adapters
    generates: bool = True  # not if the checkpoint lacks its head


class TokenRules(Struct, frozen=True):
    """`params.allowed_token_ids`, and `params.bad_words` as the sequences of tokens that a reply may not hold."""

    allowed: list[int] | None
    banned: list[list[int]]


class Request(Struct, frozen=True):
    """One sample of one prompt, validated by the front end. `id` is unique among a driver's unfinished requests."""

    id: int
    prompt: list[int]
    params: SamplingParams
    stop_ids: list[int] = []  # the request's own and, unless ignored, the model's EOS ids
    sample_index: int = 0
    priority: int = 0  # lower runs first
    cache_salt: str | None = None
    grammar: str | None = None  # `params.structured_outputs` in Lark; it is taken out of `params`, which workers get
    fallback_seed: str | None = None  # stands in for a missing `params.seed`; with neither, the driver draws one
    generated: list[int] = []  # what a driver that was lost had confirmed; the request goes on from there
    token_rules: TokenRules | None = None  # taken out of `params` too; never together with a grammar
    adapter_folder: str | None = None  # on the driver's machine
    pool_from: int | None = None  # asks for the sum of the prompt's last hidden states, from this position on


class TokenLogprobs(Struct, frozen=True, array_like=True):
    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class Finish(Struct, frozen=True):
    """A request's end. "invalid" blames its grammar, token rules or adapter, and "error" the engine, in a message."""

    id: int
    reason: Literal["stop", "length", "invalid", "error"]
    message: str = ""
    field: str | None = None  # of the request, if "invalid" blames neither its grammar nor its token rules


class Output(Struct):
    """What one step confirmed. Request `ids[i]` gained `tokens[i]`; under speculation an id may repeat."""

    ids: list[int] = []
    tokens: list[int] = []
    logprobs: dict[int, TokenLogprobs] = {}  # by index into `tokens`
    prompt_logprobs: dict[int, list[TokenLogprobs]] = {}  # by request id: the next prompt tokens, from the second on
    num_cached_tokens: dict[int, int] = {}  # by request id, once, if its prompt hit the prefix cache
    finishes: list[Finish] = []
    admitted_s: dict[int, float] = {}  # by request id, once: the driver's monotonic clock at its first plan
    pooled: dict[int, bytes] = {}  # by request id, once: the sum that `pool_from` asks for, in float32


class Adapter(Struct, frozen=True):
    """A LoRA adapter that fits the model."""

    digest: str  # equal only for adapters that compute the same
    weights: bytes  # PEFT's safetensors file
    scales: dict[str, float]  # by the name that the file gives a module


class AdapterUse(Struct, frozen=True):
    place: int  # on the device, below `max_loras`
    arriving: Adapter | None  # unless it is there already


class Admission(Struct, frozen=True):
    """All that a slot must know of the request that now owns it."""

    slot: int
    tokens: np.ndarray  # the prompt and, on resuming, the output so far
    num_prompt_tokens: int
    computed: int
    max_length: int
    noise_key: int  # 64 bits, from the seed and the sample index
    stop_ids: list[int]
    params: SamplingParams
    masked: bool = False  # each of its tokens is drawn under a mask from `Masks`
    adapter: AdapterUse | None = None


class PromptScoring(Struct, frozen=True):
    """Asks for the logprobs of `count` prompt tokens of a row, from `position` on."""

    row: int
    position: int
    count: int
    num_top: int


class PromptPooling(NamedTuple):
    """Asks for the sum of the last hidden states of `num_tokens` prompt tokens of a row, from `position` on."""

    row: int
    position: int
    num_tokens: int


class PageCopy(Struct, frozen=True, array_like=True):
    sources: np.ndarray
    targets: np.ndarray


class BlockUpdates(Struct, frozen=True):
    """New entries of a cache group's block table: block `indices[i]` of slot `slots[i]` has the i-th run of `pages`."""

    slots: np.ndarray
    indices: np.ndarray
    pages: np.ndarray
    copies: list[PageCopy] = []  # made in this order, before the plan's first step


class Prefixes(Struct, frozen=True, array_like=True):
    """Decoding rows with the same id above 0 have the same keys and values for their first `lengths` tokens."""

    ids: np.ndarray
    lengths: np.ndarray  # 0 where the id is

    def of(self, rows: np.ndarray) -> "Prefixes":
        return Prefixes(self.ids[rows], self.lengths[rows])


class Plan(Struct, frozen=True, tag=True):
    """Table updates, then `num_steps` steps over a list of rows. Rows that compute one token come first.

    A row is live while its slot is RUNNING and has computed fewer than `limits[row]` tokens.
    """

    id: int
    admissions: list[Admission]
    block_updates: list[BlockUpdates]  # for each cache group
    slots: np.ndarray
    positions: np.ndarray  # tokens computed before the plan: exact for a prefill, an upper bound for a decode
    counts: np.ndarray  # tokens of the first step
    limits: np.ndarray
    num_steps: int
    num_draft_tokens: int = 0  # above zero only when every row decodes
    logprob_rows: list[int] = []
    num_top_logprobs: int = 0
    scorings: list[PromptScoring] = []
    poolings: list[PromptPooling] = []
    masked_slots: list[int] = []  # with any, the plan has one step, and `Masks` follow it
    prefixes: Prefixes | None = None  # rows that share one are neighbours


class Masks(Struct, frozen=True, tag=True):
    """For the `masked_slots` of the earliest plan that has had none. They are sent even if its requests have ended."""

    masks: list[bytes]  # one bit a token, little-endian, set where the token is allowed


class StepResult(Struct, frozen=True):
    """`tokens` is [rows, 1 + num_draft_tokens], flattened and padded with NO_TOKEN."""

    plan_id: int
    step: int
    tokens: np.ndarray
    statuses: np.ndarray
    duration_s: float
    num_drafted: int = 0
    logprobs: dict[int, TokenLogprobs] = {}  # by index into `tokens`
    prompt_logprobs: list[list[TokenLogprobs]] = []  # one list for each of the plan's scorings
    compiles_after_warmup: int = 0
    pooled: bytes = b""  # float32 [the plan's poolings, features]


Holding = Literal["weights", "kv_cache"]  # what a sleep gives up, by vLLM's tags


class Sleep(Struct, frozen=True, tag=True):
    keeps_weights: bool  # in the host's memory


class Wake(Struct, frozen=True, tag=True):
    holdings: frozenset[Holding]


class LoadWeights(Struct, frozen=True, tag=True):
    checkpoint: str
    from_pairs: bool = False  # then only the driver's node has the folder, and it may lack the model's buffers


Command = Sleep | Wake | LoadWeights


class Outcome(Struct, frozen=True):
    """All ranks have the same. A command that met a problem changed nothing."""

    problem: str | None = None
    blames: Literal["values", "files", "memory"] = "values"


def encode(message: Any) -> bytes:
    return msgspec.msgpack.encode(message, enc_hook=lambda array: np.ascontiguousarray(array, np.int32).data)


def decoder(kind: Any) -> msgspec.msgpack.Decoder:
    return msgspec.msgpack.Decoder(kind, dec_hook=lambda _, data: np.frombuffer(data, np.int32))
