"""From words of codes to weights, in few instructions: these functions set the pace of a packed matrix.

Each takes `words` of [rows, words], and `steps` and `zeros` of [rows, runs], and gives [rows, columns]. They use
nothing but broadcasts and arithmetic, so that Triton has each thread decode just what its matrix instruction takes.
The paired ones compute two weights an instruction, in a 16-bit type.
"""

import triton
import triton.language as tl

from paceline.device.triton_fp8 import widen
from paceline.worker.formats.matrix import Weights


@triton.jit
def integers(weights: Weights, words: tl.tensor, steps: tl.tensor, zeros: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    NUM_CODES: tl.constexpr = 16 if weights.per_word == 8 else 256
    zeros = tl.full(steps.shape, NUM_CODES // 2, tl.float32) if zeros is None else zeros.to(tl.float32)
    if NUM_CODES == 16 and (steps.dtype == tl.float16 or (steps.dtype == tl.bfloat16 and weights.pairs_bfloat16)):
        # As it stands, a code is a subnormal number. One step takes it to (code - zero) / 512, exactly.
        codes = _halves((words[:, :, None] >> (tl.arange(0, 4) * 4)) & 0x000F000F, steps.dtype)
        factor = tl.full(codes.shape, 2.0**15 if steps.dtype == tl.float16 else 2.0**124, steps.dtype)
        values = tl.fma(codes, factor, _spread((zeros * -(2.0**-9)).to(steps.dtype), codes))
        values *= _spread((steps * 512).to(steps.dtype), codes)
        result = values if values.dtype == dtype else _narrowed(values.to(tl.float32), dtype, EXACT=False)
    else:
        codes = _flat((words[:, :, None] >> _places(weights.per_word)) & (NUM_CODES - 1)).to(tl.float32)
        wide = steps.to(tl.float32)
        result = _narrowed(tl.fma(codes, _spread(wide, codes), _spread(-wide * zeros, codes)), dtype, EXACT=False)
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
    """The sign and the other three bits each go to their place in a wider type, whose exponent has a higher bias."""
    HALF: tl.constexpr = dtype == tl.float16
    if HALF or (dtype == tl.bfloat16 and weights.pairs_bfloat16):
        tops = words[:, :, None] << (12 - tl.arange(0, 4) * 4)
        sizes = (tops >> 3) & 0x0E000E00 if HALF else (tops >> 6) & 0x01C001C0
        codes = _halves(tops & -0x7FFF8000 | sizes, dtype)
        result = codes * tl.full(codes.shape, 2.0**14 if HALF else 2.0**126, dtype) * _spread(steps.to(dtype), codes)
    else:
        bits = _flat((words[:, :, None] << (28 - _places(8)) >> 6) & -0x7E400000)
        result = _narrowed(bits.to(tl.float32, bitcast=True) * 2.0**126 * _spread(steps, bits), dtype, EXACT=True)
    return result


@triton.jit
def _places(PER_WORD: tl.constexpr) -> tl.tensor:
    """The lowest bit of each code in its word."""
    codes = tl.arange(0, PER_WORD)
    return codes // 2 * 4 + codes % 2 * 16 if PER_WORD == 8 else codes * 8


@triton.jit
def _halves(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """From [rows, words, 4], each of which holds two numbers."""
    return _flat(tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))).to(dtype, bitcast=True)


@triton.jit
def _flat(values: tl.tensor) -> tl.tensor:
    return tl.reshape(values, [values.shape[0], values.numel // values.shape[0]])


@triton.jit
def _spread(by_run: tl.tensor, like: tl.tensor) -> tl.tensor:
    RUNS: tl.constexpr = by_run.shape[1]
    return _flat(tl.broadcast_to(by_run[:, :, None], [like.shape[0], RUNS, like.shape[1] // RUNS]))


@triton.jit
def _narrowed(values: tl.tensor, dtype: tl.constexpr, EXACT: tl.constexpr) -> tl.tensor:
    """Most AMD chips round to bfloat16 in five instructions. With no NaN, and ties away from 0, one or none will do."""
    if dtype == tl.bfloat16:
        bits = values.to(tl.int32, bitcast=True)
        values = ((bits if EXACT else bits + 0x8000) >> 16).to(tl.int16).to(dtype, bitcast=True)
    return values.to(dtype)
