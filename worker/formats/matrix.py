"""A matrix on the device, and what its format has to offer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from paceline.device.chips import Chip
from paceline.device.launcher import Launcher
from paceline.worker.tensors import Cut, Tensors

_WIDENED_ROWS = 4096  # at once: that takes many times the memory of its result


class Weights(NamedTuple):
    """A matrix as the kernels take it. `decode` makes numbers of `data`, and `scales` then multiply their sums."""

    data: Tensor  # [outputs, inputs], or int32 words of several inputs each
    scales: Tensor | None = None  # float32 [outputs, groups]
    group: int = 0  # how many inputs share a scale, a power of two; 0 if a row has one scale or none
    decode: Any = None  # a Triton function; None is a plain conversion
    # The rest is for words.
    steps: Tensor | None = None
    zeros: Tensor | None = None
    per_word: int = 1
    run: int = 0  # how many inputs share a step and a zero, a power of two
    width: int = 0  # the inputs: as a constant, it tells the compiler how rows are aligned
    pairs_bfloat16: bool = False  # these four as in `Chip`
    doubles_operands: bool = False
    async_products: bool = False
    inline_ptx: bool = False


class Format(Protocol):
    """A layout on the device. Matrices can be stacked only if their formats compare equal."""

    @property
    def narrow(self) -> bool:
        """Whether its weights have under 16 bits, so that only Paceline's kernels can multiply them."""

    @property
    def input_dtype(self) -> torch.dtype | None:
        """The type into which several tokens are scaled for the hardware to multiply, if any."""

    def widen(self, matrix: "Matrix", dtype: torch.dtype) -> Tensor:
        """The values that the matrix stands for. This defines the format."""

    def weights(self, matrix: "Matrix", launch: Launcher) -> Weights: ...


class Reader(Protocol):
    """A layout in checkpoints. `name` is that which the matrix's tensor would have if it were not quantised."""

    def recognizes(self, tensors: Tensors, name: str) -> bool: ...

    def read(self, tensors: Tensors, cut: Cut, device: torch.device) -> "Matrix": ...


class Matrix(NamedTuple):
    """Each tensor but `order` has one line for each row, so rows are selected and stacked alike in all formats."""

    format: Format
    data: Tensor
    scales: Tensor | None = None  # float32, each for an equal run of its row
    # A matrix is packed if its data are words of codes. Each equal run of a row then has a step, and maybe a zero.
    steps: Tensor | None = None
    zeros: Tensor | None = None
    order: Tensor | None = None  # [experts or 1, columns]: the input that each column takes, if not its own

    @property
    def height(self) -> int:
        return self.data.shape[0]

    @property
    def packed(self) -> bool:
        return self.steps is not None

    @property
    def by_row(self) -> tuple[Tensor | None, ...]:
        return self.data, self.scales, self.steps, self.zeros

    def widened(self, dtype: torch.dtype) -> Tensor:
        """It takes `arranged` inputs."""
        return self.format.widen(self, dtype)

    def arranged(self, inputs: Tensor) -> Tensor:
        return inputs if self.order is None else inputs.index_select(1, self.order[0])

    def restored(self, dtype: torch.dtype, num_inputs: int) -> Tensor:
        """Widened, with column i for input i."""
        if not self.format.narrow:
            return self.widened(dtype)
        out = self.data.new_zeros((self.height, num_inputs), dtype=dtype)
        order = torch.arange(num_inputs, device=out.device) if self.order is None else self.order[0]
        for start in range(0, self.height, _WIDENED_ROWS):
            rows = slice(start, start + _WIDENED_ROWS)
            out[rows].index_add_(1, order, self.rows(rows).widened(dtype))  # padding adds zeros
        return out

    def weights(self, launch: Launcher) -> Weights:
        return self.format.weights(self, launch)

    def packed_weights(self, chip: Chip, decode: Any, per_word: int) -> Weights:
        assert self.steps is not None
        width = self.data.shape[1] * per_word
        layout = per_word, width // self.steps.shape[1], width
        traits = chip.pairs_bfloat16, chip.doubles_operands, chip.async_products, chip.inline_ptx
        return Weights(self.data, self.scales, 0, decode, self.steps, self.zeros, *layout, *traits)

    def rows(self, selection: slice | Tensor) -> "Matrix":
        return _combined([self], lambda parts: parts[0][selection])

    def expert(self, index: int, num_experts: int) -> "Matrix":
        height, order = self.height // num_experts, None if self.order is None else self.order[index : index + 1]
        return self.rows(slice(index * height, (index + 1) * height))._replace(order=order)


def require_lone_matrix(cut: Cut) -> None:
    if cut.transposed or len(cut.shape) != 2:
        raise ValueError(f"the checkpoint's {cut.name} is quantised, and stacked or transposed, which is not supported")


def alike(matrices: Sequence[Matrix]) -> bool:
    """Whether they can be experts of one layer."""
    return len({_layout(each) for each in matrices}) == 1


def stackable(matrices: Sequence[Matrix]) -> bool:
    """Whether they can be rows of one matrix."""
    first, *others = (each.order for each in matrices)
    return alike(matrices) and all(first is None or each is None or torch.equal(first, each) for each in others)


def stack(matrices: Sequence[Matrix], num_experts: int = 1) -> Matrix:
    """Their rows, one after another. If each has the rows of several experts, the result keeps an expert's together."""

    def join(parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.unflatten(0, (num_experts, -1)) for part in parts], dim=1).flatten(0, 1)

    matrix = matrices[0] if len(matrices) == 1 else _combined(matrices, join)
    return matrix if matrix.order is None else matrix._replace(order=matrix.order.expand(num_experts, -1))


def stack_experts(experts: Sequence[Matrix]) -> Matrix:
    """Each keeps its own order of inputs. The narrower ones get more runs, with steps of zero."""

    def join(parts: Sequence[Tensor]) -> Tensor:
        width = max(part.shape[1] for part in parts)
        return torch.cat([functional.pad(part, (0, width - part.shape[1])) for part in parts])

    orders = [each.order for each in experts if each.order is not None]
    return _combined(experts, join)._replace(order=join(orders)) if orders else stack(experts)


def _combined(matrices: Sequence[Matrix], combine: Callable[[Sequence[Tensor]], Tensor]) -> Matrix:
    fields: list[Any] = list(zip(*(each.by_row for each in matrices), strict=True))
    data, scales, steps, zeros = (None if parts[0] is None else combine(parts) for parts in fields)
    assert data is not None
    return matrices[0]._replace(data=data, scales=scales, steps=steps, zeros=zeros)


def _layout(matrix: Matrix) -> tuple[Any, ...]:
    tensors = (None if each is None else (each.dtype, matrix.data.shape[1] / each.shape[1]) for each in matrix.by_row)
    return matrix.format, matrix.order is None, *tensors
