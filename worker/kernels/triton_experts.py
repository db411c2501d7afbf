"""A mixture of experts with no host synchronisation: route, group by expert, two grouped products, and a sum.

A pair is a token with one of its experts; pair `token * per_token + j` has the token's j-th best. Every pair has its
own row in each product, so a token's result depends on no other token, and nothing is added atomically.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.attention.launcher import Launcher
from paceline.attention.triton_fp8 import widen
from paceline.attention.triton_sync import await_inputs
from paceline.worker.kernels.operands import Experts, scale_group
from paceline.worker.kernels.torch_experts import LARGEST_SCORE
from paceline.worker.kernels.triton_pointwise import activation

_ROUTED_TOKENS = 4  # by one program
_CHUNK = 1024


class _Groups(NamedTuple):
    """Which pairs each expert has. A lone token's experts all differ, so `chosen` says it all."""

    chosen: Tensor  # [tokens, per_token]
    members: Tensor | None = None  # [experts, tokens]: each expert's pairs, in rising order
    counts: Tensor | None = None  # [experts]


def mix_experts(
    launch: Launcher, inputs: Tensor, scores: Tensor, experts: Experts, out: Tensor, accumulate: bool
) -> None:
    chosen, shares = route(launch, scores, experts)
    groups = _Groups(chosen) if len(inputs) == 1 else _group(launch, chosen, len(experts.up))
    inner = _multiply(launch, inputs, experts.up, experts.up_scales, groups, experts.activation)
    products = _multiply(launch, inner, experts.down, experts.down_scales, groups, None)
    launch(
        _sum_pairs,
        (len(out) * triton.cdiv(out.shape[1], _CHUNK),),
        *(products, shares, out),
        PER_TOKEN=experts.per_token,
        SIZE=out.shape[1],
        ACCUMULATE=accumulate,
        CHUNK=_CHUNK,
    )


def route(launch: Launcher, scores: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    num_tokens, num_experts = scores.shape
    chosen = scores.new_empty((num_tokens, experts.per_token), dtype=torch.int32)
    shares = torch.empty_like(chosen, dtype=torch.float32)
    launch(
        _route,
        (triton.cdiv(num_tokens, _ROUTED_TOKENS),),
        *(scores, chosen, shares, num_tokens),
        EXPERTS=num_experts,
        PER_TOKEN=experts.per_token,
        RENORMALIZE=experts.renormalize,
        LARGEST=LARGEST_SCORE,
        TOKENS=_ROUTED_TOKENS,
        WIDTH=triton.next_power_of_2(num_experts),
        PLACES=triton.next_power_of_2(experts.per_token),
    )
    return chosen, shares


def _group(launch: Launcher, chosen: Tensor, num_experts: int) -> _Groups:
    members, counts = chosen.new_empty((num_experts, len(chosen))), chosen.new_empty(num_experts)
    operands = (chosen, members, counts, len(chosen))
    launch(_list_members, (num_experts,), *operands, PER_TOKEN=chosen.shape[1], CHUNK=2 * _CHUNK)
    return _Groups(chosen, members, counts)


def _multiply(
    launch: Launcher, inputs: Tensor, weights: Tensor, scales: Tensor | None, groups: _Groups, gate: str | None
) -> Tensor:
    """[pairs, outputs]. With a `gate` activation the weights are gated and the inputs are tokens, else pairs."""
    (num_experts, height, depth), (num_tokens, per_token) = weights.shape, groups.chosen.shape
    num_pairs, tiles = num_tokens * per_token, launch.architecture.expert_tiles
    # Most experts should fit into one tile of pairs, so that their weights are read once.
    rows = min((rows for rows in tiles if 1.25 * num_pairs <= rows * num_experts), default=max(tiles))
    tile, group = tiles[rows], scale_group(weights, scales)
    if group:  # scales by blocks need a second set of sums
        tile = tile._replace(rows=min(tile.rows, 128))
    most_tiles = min(num_pairs, (num_pairs + num_experts * (rows - 1)) // rows)
    out = inputs.new_empty((num_pairs, height // 2 if gate else height))
    launch(
        _grouped_product,
        (most_tiles * triton.cdiv(height, tile.rows),),
        *(inputs, launch.readable(weights), scales, *groups, out, num_tokens),
        EXPERTS=num_experts,
        PAIRS_PER_INPUT=per_token if gate else 1,
        OUTPUTS=out.shape[1],
        INPUTS=depth,
        GATE=gate,
        ROWS=rows,
        HEIGHT=tile.rows,
        DEPTH=max(16, min(tile.columns * 2 // inputs.itemsize, group or triton.next_power_of_2(depth))),
        GROUP=group,
        WIDTH=triton.next_power_of_2(num_experts),
        tile=tile,
    )
    return out


@triton.jit(do_not_specialize=["num_tokens"])
def _route(
    scores_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    num_tokens: int,
    EXPERTS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    LARGEST: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    PLACES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    tokens, experts = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, WIDTH)[None, :]
    present = (tokens < num_tokens) & (experts < EXPERTS)
    scores = tl.load(scores_ptr + tokens * EXPERTS + experts, mask=present, other=0.0).to(tl.float32)
    scores = tl.minimum(tl.maximum(tl.where(scores == scores, scores, 0.0), -LARGEST), LARGEST)
    scores = tl.where(experts < EXPERTS, scores, float("-inf"))
    highest = tl.max(scores, 1, keep_dims=True)
    total = tl.sum(tl.exp(scores - highest), 1, keep_dims=True)

    places = tl.arange(0, PLACES)[None, :]
    chosen, shares = tl.zeros([TOKENS, PLACES], tl.int32), tl.zeros([TOKENS, PLACES], tl.float32)
    for place in tl.static_range(PER_TOKEN):
        best = tl.max(scores, 1, keep_dims=True)
        expert = tl.min(tl.where(scores == best, experts, WIDTH), 1, keep_dims=True)
        chosen = tl.where(places == place, expert, chosen)
        shares = tl.where(places == place, tl.exp(best - highest), shares)
        scores = tl.where(experts == expert, float("-inf"), scores)
    if RENORMALIZE:
        total = tl.sum(shares, 1, keep_dims=True)
    pairs, stored = tokens * PER_TOKEN + places, (tokens < num_tokens) & (places < PER_TOKEN)
    tl.store(chosen_ptr + pairs, chosen, mask=stored)
    tl.store(shares_ptr + pairs, shares / total, mask=stored)


@triton.jit(do_not_specialize=["num_tokens"])
def _list_members(
    chosen_ptr: tl.tensor,
    members_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    num_tokens: int,
    PER_TOKEN: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for each expert."""
    await_inputs(PDL)
    expert, num_pairs, count = tl.program_id(0), num_tokens * PER_TOKEN, 0
    for start in range(0, num_pairs, CHUNK):
        pairs = start + tl.arange(0, CHUNK)
        own = (tl.load(chosen_ptr + pairs, mask=pairs < num_pairs, other=-1) == expert).to(tl.int32)
        tl.store(members_ptr + expert * num_tokens + count + tl.cumsum(own, 0) - 1, pairs, mask=own > 0)
        count += tl.sum(own)
    tl.store(counts_ptr + expert, count)


@triton.jit(do_not_specialize=["num_tokens"])
def _grouped_product(
    inputs_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    members_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: int,
    EXPERTS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATE: tl.constexpr,
    ROWS: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program multiplies up to ROWS pairs of one expert with one band, HEIGHT rows, of that expert's weights.

    The grid suits the worst routing, and spare programs leave at once. Neighbours share a band, and so find it cached.
    """
    await_inputs(PDL)
    HALVES: tl.constexpr = 1 if GATE is None else 2
    BANDS: tl.constexpr = (HALVES * OUTPUTS + HEIGHT - 1) // HEIGHT
    program, rows = tl.program_id(0), tl.arange(0, ROWS)
    if members_ptr is None:
        expert, band = tl.load(chosen_ptr + program // BANDS), program % BANDS
        pairs, present = tl.zeros([ROWS], tl.int32) + program // BANDS, rows == 0
    else:
        experts = tl.arange(0, WIDTH)
        programs = tl.cdiv(tl.load(counts_ptr + experts, mask=experts < EXPERTS, other=0), ROWS) * BANDS
        earlier = tl.cumsum(programs, 0) <= program
        expert = tl.sum(earlier.to(tl.int32))
        if expert >= EXPERTS:
            return
        program -= tl.sum(tl.where(earlier, programs, 0))
        count = tl.load(counts_ptr + expert)
        band, rows = program // tl.cdiv(count, ROWS), program % tl.cdiv(count, ROWS) * ROWS + rows
        present = rows < count
        pairs = tl.load(members_ptr + expert * num_tokens + rows, mask=present, other=0)

    lines, depths = band * HEIGHT + tl.arange(0, HEIGHT), tl.arange(0, DEPTH)
    lines = lines % HALVES * OUTPUTS + lines // HALVES % OUTPUTS  # each gate is followed by its partner
    weights_ptr += expert.to(tl.int64) * (HALVES * OUTPUTS * INPUTS)
    weight_cells = weights_ptr + (lines[None, :] * INPUTS + depths[:, None])
    input_cells = inputs_ptr + ((pairs // PAIRS_PER_INPUT).to(tl.int64)[:, None] * INPUTS + depths[None, :])
    sums = tl.zeros([ROWS, HEIGHT], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        inside = tl.full([DEPTH], 1, tl.int1) if INPUTS % DEPTH == 0 else start + depths < INPUTS
        x = tl.load(input_cells + start, mask=present[:, None] & inside[None, :], other=0.0)
        weights = widen(tl.load(weight_cells + start, mask=inside[:, None], other=0.0), x.dtype)
        if GROUP > 0:
            scales = tl.load(scales_ptr + (expert * HALVES * OUTPUTS + lines) * (INPUTS // GROUP) + start // GROUP)
            sums += tl.dot(x, weights, input_precision="ieee") * scales[None, :]
        else:
            sums = tl.dot(x, weights, sums, input_precision="ieee")
    if scales_ptr is not None and GROUP == 0:
        sums *= tl.load(scales_ptr + expert * HALVES * OUTPUTS + lines)[None, :]
    if GATE is None:
        result = sums
    else:
        gate, up = tl.split(tl.reshape(sums, [ROWS, HEIGHT // 2, 2]))
        result = activation(gate, GATE) * up
    columns = band * (HEIGHT // HALVES) + tl.arange(0, HEIGHT // HALVES)[None, :]
    tl.store(out_ptr + pairs.to(tl.int64)[:, None] * OUTPUTS + columns, result, present[:, None] & (columns < OUTPUTS))


@triton.jit
def _sum_pairs(
    products_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    out_ptr: tl.tensor,
    PER_TOKEN: tl.constexpr,
    SIZE: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    chunks: tl.constexpr = (SIZE + CHUNK - 1) // CHUNK
    token, columns = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks * CHUNK + tl.arange(0, CHUNK)
    total, present = tl.zeros([CHUNK], tl.float32), columns < SIZE
    for place in tl.static_range(PER_TOKEN):
        pair = token * PER_TOKEN + place
        total += tl.load(shares_ptr + pair) * tl.load(products_ptr + pair * SIZE + columns, mask=present).to(tl.float32)
    if ACCUMULATE:
        total += tl.load(out_ptr + token * SIZE + columns, mask=present).to(tl.float32)
    tl.store(out_ptr + token * SIZE + columns, total, mask=present)
