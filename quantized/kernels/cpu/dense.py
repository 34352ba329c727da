"""16-bit weights times float32 activations.

On a CPU without bfloat16 instructions, torch's own bfloat16 product is several times slower than its float32 one,
and converting the weights first doubles the bytes read. Here they are widened in registers, which is exact.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import ir
from torch import Tensor

from quantized.formats.dense import Dense
from quantized.formats.matrix import Matrix
from quantized.kernels import reference
from quantized.kernels.cpu.floats import as_bits
from quantized.kernels.cpu.launching import as_arrays, launch, share_threads
from quantized.kernels.cpu.sweep import PREFETCH_BYTES, Operand, product_kernel
from quantized.kernels.cpu.vectors import I16, I64, Portable, Value, target_features
from quantized.kernels.fused import Launch

BLOCKED_TOKENS = 64  # from here on arithmetic is the limit, and torch's blocked products overtake the fused kernel
HAS_NATIVE = bool({"avx512bf16", "amx-bf16"} & target_features()) and torch.backends.mkldnn.is_available()


class DenseSteps:
    def __init__(self, dtype: torch.dtype, v: Portable, tensors: list[Operand], x: Operand, _: Value) -> None:
        self.dtype, self.v, self.weight, self.x = dtype, v, tensors[0], x
        self.step_columns = v.lanes

    def weights(self, row: Value, step: Value, left: Value | None) -> Iterator[Value]:
        v, b = self.v, self.v.b
        weight, at = self.weight.row(row), b.mul(step, I64(2 * v.lanes))
        v.prefetch(weight, b.add(at, I64(PREFETCH_BYTES)))
        yield v.widen(v.load(weight, at, ir.VectorType(I16, v.lanes), left), self.dtype)

    def activations(self, token: Value, step: Value, left: Value | None) -> Iterator[Value]:
        yield self.v.load(self.x.row(token), self.v.b.mul(step, I64(4 * self.v.lanes)), self.v.floats, left)

    def accumulate(self, weights: Value, activations: Value, sums: Value) -> Value:
        return self.v.multiply_add(weights, activations, sums)


@cache
def product(format: Dense, careful: bool) -> reference.Matmul:
    """Unless it is careful, it is free to round the activations where the CPU has bfloat16 instructions."""
    return Fused(format, not careful and HAS_NATIVE and format.dtype == torch.bfloat16)


@cache
def _kernel(format: Dense) -> Callable[..., None]:
    return product_kernel(repr(format), partial(DenseSteps, format.dtype))


class Fused:
    def __init__(self, format: Dense, native: bool) -> None:
        self._kernel, self._native = _kernel(format), native

    def __call__(self, x: Tensor, matrix: Matrix) -> Tensor:
        if len(x) >= BLOCKED_TOKENS:
            return (
                F.linear(x.bfloat16(), matrix.tensors["weight"]).float()
                if self._native
                else reference.matmul(x, matrix)
            )
        out = x.new_empty(len(x), matrix.shape[0])
        launch(self._kernel, *self._operands(x.contiguous(), matrix, out), np.zeros(1, np.int64), share_threads())
        return out

    def bind(self, x: Tensor, products: Sequence[tuple[Matrix, Tensor]]) -> Launch:
        arrays, threads = [as_arrays(self._operands(x, *pair)) for pair in products], share_threads()
        return lambda: [self._kernel(*operands, np.zeros(1, np.int64), threads) for operands in arrays]

    def _operands(self, x: Tensor, matrix: Matrix, out: Tensor) -> tuple[object, ...]:
        unscaled = *as_bits(torch.ones(1)), 1.0, False
        return (matrix.tensors["weight"].view(torch.int16),), x, x.shape[1], unscaled, out
