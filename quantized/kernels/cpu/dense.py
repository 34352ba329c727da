"""bfloat16 weights times float32 activations.

On a CPU without bfloat16 instructions, torch's own bfloat16 product is several times slower than its float32 one,
and converting the weights first doubles the bytes read. Here they are widened in registers, which is exact.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from llvmlite import ir
from numba import njit
from torch import Tensor

from quantized.dense import Dense
from quantized.kernels import twin
from quantized.kernels.cpu.sweep import PREFETCH_BYTES, Operand, Steps, launch, sweep
from quantized.kernels.cpu.vectors import F32, I16, I64, Portable, Value, target_features

BLOCKED_TOKENS = 64  # from here on arithmetic is the limit, and torch's blocked products overtake the fused kernel
HAS_NATIVE = bool({"avx512bf16", "amx-bf16"} & target_features()) and torch.backends.mkldnn.is_available()


class DenseSteps:
    element: ir.IntType = I16

    def __init__(self, v: Portable, weight: Operand, x: Operand) -> None:
        self.v, self.b, self.weight, self.x = v, v.b, weight, x
        self.columns = weight.shape[1]
        self.step_columns = v.lanes

    def weights(self, row: Value, step: Value, left: Value | None) -> Value:
        v, b = self.v, self.b
        weight, at = self.weight.row(row), b.mul(step, I64(self.element.width // 8 * v.lanes))
        v.prefetch(weight, b.add(at, I64(PREFETCH_BYTES)))
        return self.widen(v.load(weight, at, ir.VectorType(self.element, v.lanes), left))

    def widen(self, stored: Value) -> Value:
        return self.b.bitcast(self.b.shl(self.b.zext(stored, self.v.ints), self.v.ints(16)), self.v.floats)

    def activations(self, token: Value, step: Value, left: Value | None) -> Value:
        at = self.b.mul(step, I64(4 * self.v.lanes))
        return self.v.load(self.x.row(token), at, ir.VectorType(F32, self.v.lanes), left)

    def accumulate(self, weights: Value, activations: Value, sums: Value) -> Value:
        return self.v.multiply_add(weights, activations, sums)

    def finish(self, total: Value) -> Value:
        return total


class Operands(NamedTuple):
    weight: Any
    x: Any

    @staticmethod
    def steps() -> type[Steps]:
        return DenseSteps


@njit(nogil=True, cache=True)
def _matmul(weight: Any, x: Any, out: Any) -> None:
    sweep(Operands(weight, x), out)


def careful_matmul(x: Tensor, matrix: Dense) -> Tensor:
    if len(x) >= BLOCKED_TOKENS:
        return twin.matmul(x, matrix)
    out = x.new_empty(len(x), matrix.shape[0])
    launch(_matmul, matrix.weight.view(torch.int16), x.contiguous(), out)
    return out


def matmul(x: Tensor, matrix: Dense) -> Tensor:
    """Like `careful_matmul`, but free to round the activations where the CPU has bfloat16 instructions."""
    if HAS_NATIVE and len(x) >= BLOCKED_TOKENS:
        return F.linear(x.bfloat16(), matrix.weight).float()
    return careful_matmul(x, matrix)
