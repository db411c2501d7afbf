"""Into bfloat16, where the hardware does not convert it. Triton's own way there takes five instructions a number."""

import triton
import triton.language as tl


@triton.jit
def narrowed(values: tl.tensor, dtype: tl.constexpr, EXACT: tl.constexpr = False) -> tl.tensor:
    """From float32 with no NaN. Ties go away from 0, and `EXACT` values need no rounding at all."""
    if dtype == tl.bfloat16:
        bits = values.to(tl.int32, bitcast=True)
        values = ((bits if EXACT else bits + 0x8000) >> 16).to(tl.int16).to(dtype, bitcast=True)
    return values.to(dtype)
