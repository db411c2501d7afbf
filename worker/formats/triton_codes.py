"""From words of codes to weights, in few instructions: these functions set the pace of a packed matrix.

Each takes `words` of [rows, words], and `steps` and `zeros` of [rows, runs], and gives [rows, columns]. Where the chip
computes two 16-bit numbers an instruction, neighbours stay together in their 32 bits from the word to the product.
"""

import triton
import triton.language as tl

from paceline.device.triton_bfloat16 import narrowed
from paceline.device.triton_fp8 import widen
from paceline.worker.formats.matrix import Weights


@triton.jit
def integers(weights: Weights, words: tl.tensor, steps: tl.tensor, zeros: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    NIBBLES: tl.constexpr = weights.per_word == 8
    zeros = tl.full(steps.shape, 8 if NIBBLES else 128, tl.float32) if zeros is None else zeros.to(tl.float32)
    if NIBBLES:
        pairs = (words[:, :, None] >> (tl.arange(0, 4) * 4)) & 0x000F000F
        first, second = pairs & 0xFF, pairs >> 16
    else:
        pairs = words[:, :, None] >> (tl.arange(0, 2) * 16)
        first, second = pairs & 0xFF, (pairs >> 8) & 0xFF
    if NIBBLES and (steps.dtype == tl.float16 or (steps.dtype == tl.bfloat16 and weights.pairs_bfloat16)):
        # As it stands, a code is a subnormal number. One step takes it to (code - zero) / 512, exactly.
        codes = _halves(pairs, steps.dtype)
        factor = tl.full(codes.shape, 2.0**15 if steps.dtype == tl.float16 else 2.0**124, steps.dtype)
        values = _paired_fma(weights, codes, factor, _spread((zeros * -(2.0**-9)).to(steps.dtype), codes))
        values *= _spread((steps * 512).to(steps.dtype), codes)
        result = values if values.dtype == dtype else narrowed(values.to(tl.float32), dtype)
    else:
        codes, wide = _joined(first, second).to(tl.float32), steps.to(tl.float32)
        result = narrowed(tl.fma(codes, _spread(wide, codes), _spread(-wide * zeros, codes)), dtype)
    return result


@triton.jit
def mxfp4(weights: Weights, words: tl.tensor, steps: tl.tensor, zeros: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A step is a float32's exponent."""
    return _floats(weights, words, (steps.to(tl.int32) << 23).to(tl.float32, bitcast=True), dtype)


@triton.jit
def nvfp4(weights: Weights, words: tl.tensor, steps: tl.tensor, zeros: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return _floats(weights, words, widen(steps.to(tl.int8, bitcast=True), tl.float32), dtype)


@triton.jit
def _floats(weights: Weights, words: tl.tensor, steps: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The sign and the other three bits each go to their place in a 16-bit type, whose exponent has a higher bias."""
    HALF: tl.constexpr = dtype == tl.float16
    tops = words[:, :, None] << (12 - tl.arange(0, 4) * 4)
    pairs = tops & -0x7FFF8000 | ((tops >> 3) & 0x0E000E00 if HALF else (tops >> 6) & 0x01C001C0)
    if HALF or (dtype == tl.bfloat16 and weights.pairs_bfloat16):
        codes = _halves(pairs, dtype)
        result = codes * tl.full(codes.shape, 2.0**14 if HALF else 2.0**126, dtype) * _spread(steps.to(dtype), codes)
    else:
        codes = _joined(pairs << 16, pairs & -0x10000).to(tl.float32, bitcast=True)
        result = narrowed(codes * 2.0**126 * _spread(steps, codes), dtype, EXACT=True)
    return result


@triton.jit
def _paired_fma(weights: Weights, codes: tl.tensor, factor: tl.tensor, term: tl.tensor) -> tl.tensor:
    """Left to itself, NVIDIA's backend parts the pairs of bfloat16 wherever there are zeros, and joins them again."""
    if weights.inline_ptx and codes.dtype == tl.bfloat16:
        result = tl.inline_asm_elementwise(
            "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [codes, factor, term], tl.bfloat16, is_pure=True, pack=2
        )
    else:
        result = tl.fma(codes, factor, term)
    return result


@triton.jit
def _halves(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return _joined(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(dtype, bitcast=True)


@triton.jit
def _joined(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Only after a join does Triton have each thread decode what it multiplies, with no trip through shared memory."""
    return _flat(tl.join(first, second))


@triton.jit
def _flat(values: tl.tensor) -> tl.tensor:
    return tl.reshape(values, [values.shape[0], values.numel // values.shape[0]])


@triton.jit
def _spread(by_run: tl.tensor, like: tl.tensor) -> tl.tensor:
    RUNS: tl.constexpr = by_run.shape[1]
    return _flat(tl.broadcast_to(by_run[:, :, None], [like.shape[0], RUNS, like.shape[1] // RUNS]))
