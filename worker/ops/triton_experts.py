"""Experts with no host synchronisation: group by expert, two grouped products, and a sum.

A pair is a token with one of its experts; pair `token * per_token + j` has the token's j-th best. Every pair has its
own row in each product, so a token's result depends on no other token, and nothing is added atomically. The row of a
pair whose expert is on another rank is never written, and never summed.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from paceline.device.launcher import Launcher
from paceline.device.tiles import ceil_div, limit_for, power_of_2
from paceline.device.triton_slices import empty_products, summed
from paceline.device.triton_sync import await_inputs
from paceline.worker.formats.matrix import Weights
from paceline.worker.formats.plain import plain
from paceline.worker.formats.triton_weights import add_unpacked, decoded, group_scales, row_scales, unpacked
from paceline.worker.ops.epilogue import Epilogue
from paceline.worker.ops.experts import Experts, Shared
from paceline.worker.ops.linear import Linear
from paceline.worker.ops.routing import ELSEWHERE, Routes
from paceline.worker.ops.triton_epilogue import finished, weight_rows
from paceline.worker.ops.triton_widen import widened

_CHUNK = 1024
_ELSEWHERE = tl.constexpr(ELSEWHERE)


class _Groups(NamedTuple):
    """Which pairs each expert has. A lone token's experts all differ, so `chosen` says it all."""

    num_experts: int
    num_elsewhere: int
    chosen: Tensor  # [tokens, per_token]
    members: Tensor | None = None  # [experts, tokens]: each expert's pairs, in rising order
    counts: Tensor | None = None  # [experts]


def mix_experts(
    launch: Launcher,
    inputs: Tensor,
    routes: Routes,
    experts: Experts | None,
    shared: Shared,
    out: Tensor,
    accumulate: bool,
) -> None:
    products, per_token = None, 0
    if experts is not None:
        groups = _group(launch, routes.experts, experts.num_experts, experts.num_elsewhere)
        per_token = routes.experts.shape[1]
        inner = _multiply(launch, inputs, experts.up, groups, pairs_per_input=per_token)
        products = _multiply(launch, inner, experts.down, groups, pairs_per_input=1)
    chosen = routes.experts if experts is not None and experts.num_elsewhere else None
    launch(
        _sum_pairs,
        (len(out) * ceil_div(out.shape[1], _CHUNK),),
        *(products, routes.shares, chosen, shared, out),
        PER_TOKEN=per_token,
        SIZE=out.shape[1],
        ACCUMULATE=accumulate,
        CHUNK=_CHUNK,
    )


def _group(launch: Launcher, chosen: Tensor, num_experts: int, num_elsewhere: int = 0) -> _Groups:
    groups = _Groups(num_experts, num_elsewhere, chosen)
    if len(chosen) == 1:
        return groups
    groups = groups._replace(members=chosen.new_empty((num_experts, len(chosen))), counts=chosen.new_empty(num_experts))
    launch(_list_members, (num_experts,), groups, len(chosen), PER_TOKEN=chosen.shape[1], CHUNK=2 * _CHUNK)
    return groups


def _multiply(launch: Launcher, inputs: Tensor, layer: Linear, groups: _Groups, pairs_per_input: int) -> Tensor:
    """Returns [pairs, outputs]."""
    if (order := layer.matrix.order) is not None:  # each expert takes its inputs in an order of its own
        columns = order[groups.chosen.flatten()].view(len(inputs), -1)  # ELSEWHERE is a valid index: the last
        inputs, pairs_per_input = inputs.gather(1, columns).view(-1, order.shape[1]), 1
    num_experts, num_pairs, depth = groups.num_experts, groups.chosen.numel(), inputs.shape[1]
    chip, tiles, every = launch.chip, launch.chip.expert_tiles, num_experts + groups.num_elsewhere
    if layer.matrix.packed and power_of_2(len(groups.chosen)) * groups.chosen.shape[1] > chip.most_packed_pairs * every:
        layer = layer._replace(matrix=plain(widened(launch, layer.matrix, inputs)))
    if layer.matrix.packed:  # a lone token's experts are as few as dense matrices
        tiles = (groups.members is not None and chip.packed_expert_tiles) or chip.packed_tiles
    # Most experts should fit into one tile of pairs, so that their weights are read once.
    rows = limit_for(tiles, 1.25 * num_pairs / every)
    tile, weights = tiles[rows], layer.matrix.weights(launch)
    if weights.group:  # scales by groups need a second set of sums
        tile = tile._replace(rows=min(tile.rows, 128))
    most_own = min(num_pairs, len(groups.chosen) * num_experts)
    most_tiles = num_pairs if groups.members is None else min(most_own, (most_own + num_experts * (rows - 1)) // rows)
    tile_depth = max(16, min(tile.columns * 2 // inputs.itemsize, weights.group or power_of_2(depth)))
    out = inputs.new_empty((num_pairs, layer.num_outputs // num_experts))
    launch(
        _grouped_product,
        (most_tiles * ceil_div(layer.matrix.height // num_experts, tile.rows),),
        *(inputs, weights, layer.bias, layer.epilogue, groups, out, len(groups.chosen)),
        PAIRS_PER_INPUT=pairs_per_input,
        OUTPUTS=out.shape[1],
        INPUTS=depth,
        ROWS=rows,
        HEIGHT=tile.rows,
        DEPTH=tile_depth,
        SLICES=min(tile.slices, tile_depth // 16),
        WIDTH=power_of_2(num_experts),
        tile=tile,
    )
    return out


@triton.jit(do_not_specialize=["num_tokens"])
def _list_members(
    groups: _Groups, num_tokens: int, PER_TOKEN: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr
) -> None:
    """One program for each expert."""
    await_inputs(PDL)
    expert, num_pairs, count = tl.program_id(0), num_tokens * PER_TOKEN, 0
    for start in range(0, num_pairs, CHUNK):
        pairs = start + tl.arange(0, CHUNK)
        own = (tl.load(groups.chosen + pairs, mask=pairs < num_pairs, other=-1) == expert).to(tl.int32)
        tl.store(groups.members + expert * num_tokens + count + tl.cumsum(own, 0) - 1, pairs, mask=own > 0)
        count += tl.sum(own)
    tl.store(groups.counts + expert, count)


@triton.jit(do_not_specialize=["num_tokens"])
def _grouped_product(
    inputs_ptr: tl.tensor,
    weights: Weights,
    bias_ptr: tl.tensor,
    epilogue: Epilogue,
    groups: _Groups,
    out_ptr: tl.tensor,
    num_tokens: int,
    PAIRS_PER_INPUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
    SLICES: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program multiplies up to ROWS pairs of one expert with one band, HEIGHT rows, of that expert's weights.

    The grid suits the worst routing, and spare programs leave at once. Neighbours share a band, and so find it cached.
    """
    await_inputs(PDL)
    HALVES: tl.constexpr = 2 if epilogue.gated else 1
    BANDS: tl.constexpr = (HALVES * OUTPUTS + HEIGHT - 1) // HEIGHT
    program, rows = tl.program_id(0), tl.arange(0, ROWS)
    if groups.members is None:
        expert, band = tl.load(groups.chosen + program // BANDS), program % BANDS
        if groups.num_elsewhere > 0:  # noqa: SIM102 (this one is decided as the kernel compiles)
            if expert == _ELSEWHERE:
                return
        pairs, present = tl.zeros([ROWS], tl.int32) + program // BANDS, rows == 0
    else:
        experts = tl.arange(0, WIDTH)
        programs = tl.cdiv(tl.load(groups.counts + experts, mask=experts < groups.num_experts, other=0), ROWS) * BANDS
        earlier = tl.cumsum(programs, 0) <= program
        expert = tl.sum(earlier.to(tl.int32))
        if expert >= groups.num_experts:
            return
        program -= tl.sum(tl.where(earlier, programs, 0))
        count = tl.load(groups.counts + expert)
        band, rows = program // tl.cdiv(count, ROWS), program % tl.cdiv(count, ROWS) * ROWS + rows
        present = rows < count
        pairs = tl.load(groups.members + expert * num_tokens + rows, mask=present, other=0)

    lines, depths = weight_rows(band, OUTPUTS, epilogue, HEIGHT), tl.arange(0, DEPTH)
    expert_ptr = weights.data + expert.to(tl.int64) * (HALVES * OUTPUTS * INPUTS)
    weight_cells = expert_ptr + (lines[None, :] * INPUTS + depths[:, None])
    input_cells = inputs_ptr + ((pairs // PAIRS_PER_INPUT).to(tl.int64)[:, None] * INPUTS + depths[None, :])
    lines += expert * (HALVES * OUTPUTS)
    PACKED: tl.constexpr = weights.steps is not None  # the weights are then the left operand
    sums = empty_products(HEIGHT, ROWS, SLICES) if PACKED else tl.zeros([ROWS, HEIGHT], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        inside = tl.full([DEPTH], 1, tl.int1) if INPUTS % DEPTH == 0 else start + depths < INPUTS
        x = tl.load(input_cells + start, mask=present[:, None] & inside[None, :], other=0.0)
        if PACKED:
            sums = add_unpacked(weights, unpacked(weights, lines.to(tl.int64), start, DEPTH, x.dtype), x, sums)
        else:
            tile = decoded(weights, tl.load(weight_cells + start, mask=inside[:, None], other=0.0), x.dtype)
            if weights.group > 0:
                scales = tl.load(group_scales(weights, lines, start, INPUTS))
                sums += tl.dot(x, tile, input_precision="ieee") * scales[None, :]
            else:
                sums = tl.dot(x, tile, sums, input_precision="ieee")
    product = tl.trans(summed(sums)) if PACKED else sums
    result = finished(product * row_scales(weights, lines), bias_ptr, lines, epilogue)
    columns = band * (HEIGHT // HALVES) + tl.arange(0, HEIGHT // HALVES)[None, :]
    tl.store(out_ptr + pairs.to(tl.int64)[:, None] * OUTPUTS + columns, result, present[:, None] & (columns < OUTPUTS))


@triton.jit
def _sum_pairs(
    products_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    shared: Shared,
    out_ptr: tl.tensor,
    PER_TOKEN: tl.constexpr,
    SIZE: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`chosen_ptr` is None if no expert is elsewhere."""
    await_inputs(PDL)
    chunks: tl.constexpr = (SIZE + CHUNK - 1) // CHUNK
    token, columns = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks * CHUNK + tl.arange(0, CHUNK)
    total, present = tl.zeros([CHUNK], tl.float32), columns < SIZE
    for place in tl.static_range(PER_TOKEN):
        pair = token * PER_TOKEN + place
        own = present if chosen_ptr is None else present & (tl.load(chosen_ptr + pair) != _ELSEWHERE)
        total += tl.load(shares_ptr + pair) * tl.load(products_ptr + pair * SIZE + columns, own, 0.0).to(tl.float32)
    if shared.output is not None:
        share = (
            1.0
            if shared.gates is None
            else tl.sigmoid(tl.load(shared.gates + token * shared.gate_stride).to(tl.float32))
        )
        total += share * tl.load(shared.output + token * SIZE + columns, mask=present).to(tl.float32)
    if ACCUMULATE:
        total += tl.load(out_ptr + token * SIZE + columns, mask=present).to(tl.float32)
    tl.store(out_ptr + token * SIZE + columns, total, mask=present)
