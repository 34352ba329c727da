"""int8 weights times float32 activations: the dense loop with another widening, and each row's scale last."""

from typing import Any

from llvmlite import ir
from numba import njit
from torch import Tensor

from quantized.int8 import Int8
from quantized.kernels import twin
from quantized.kernels.cpu import dense
from quantized.kernels.cpu.sweep import Steps, launch, sweep
from quantized.kernels.cpu.vectors import I8, Value


class Int8Steps(dense.DenseSteps):
    element: ir.IntType = I8

    def widen(self, stored: Value) -> Value:
        return self.b.sitofp(self.b.sext(stored, self.v.ints), self.v.floats)


class Operands(dense.Operands):
    @staticmethod
    def steps() -> type[Steps]:
        return Int8Steps


@njit(nogil=True, cache=True)
def _matmul(weight: Any, x: Any, out: Any) -> None:
    sweep(Operands(weight, x), out)


def matmul(x: Tensor, matrix: Int8) -> Tensor:
    if len(x) >= dense.BLOCKED_TOKENS:
        return twin.matmul(x, matrix)
    out = x.new_empty(len(x), matrix.shape[0])
    launch(_matmul, matrix.weight, x.contiguous(), out)
    return out.mul_(matrix.weight_scale)
