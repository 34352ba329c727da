"""What every kernel that multiplies by a weight matrix offers, and how several matrices come to share a launch.

A matrix has `rows` and `columns`. The rows of the activations are called `tokens` here, to keep the two apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Protocol, runtime_checkable

from torch import Tensor

from quantized.kernels.fused import Launch
from quantized.kernels.twin import Matmul
from quantized.matrix import Matrix

Stack = Sequence[tuple[Matrix, Tensor]]  # matrices of one format that share an input, each with its output

MOST_STACKED = 4


@runtime_checkable
class BindableMatmul(Protocol):
    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can hold its launches."""
        return True

    def bind(self, x: Tensor, stack: Stack) -> Launch:
        """A launch that writes x [tokens, columns] times each transposed matrix to its output. All are contiguous."""

    def __call__(self, x: Tensor, matrix: Matrix) -> Tensor:
        out = x.new_empty(len(x), matrix.shape[0])
        self.bind(x.contiguous(), [(matrix, out)])()
        return out


@dataclass(frozen=True)
class Copying(BindableMatmul):
    """A plain function, whose launch copies each result to its output."""

    function: Matmul

    @property
    def capturable(self) -> bool:
        return False

    def bind(self, x: Tensor, stack: Stack) -> Launch:
        def launch() -> None:
            for matrix, out in stack:
                out.copy_(self.function(x, matrix))

        return launch

    def __call__(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self.function(x, matrix)


def bindable(matmul: Matmul) -> BindableMatmul:
    return matmul if isinstance(matmul, BindableMatmul) else Copying(matmul)


def bound_products(x: Tensor, products: Sequence[tuple[Matmul, Matrix, Tensor]]) -> list[Launch]:
    """Each matrix times x, into its output. Neighbours that have the same kernel share a launch, if it can `bind`."""
    launches: list[Launch] = []
    for matmul, run in groupby(products, lambda product: product[0]):
        pairs = [(matrix, out) for _, matrix, out in run]
        launches.append(getattr(matmul, "bind", partial(Copying.bind, Copying(matmul)))(x, pairs))
    return launches
