"""The parts of a decode step that lie between its products, in Numba. They are too small to be worth threads."""

from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from quantized.kernels.cpu.attention import attention as attention
from quantized.kernels.cpu.floats import as_bits, exp, inlined, widened
from quantized.kernels.cpu.jit.launching import Kernel, bound, compile_kernel
from quantized.kernels.fused import Launch, Norm


def add_norm(x: Tensor, branch: Tensor | None, after: Norm | None, before: Norm | None, out: Tensor | None) -> Launch:
    """x += after(branch), and then out = before(x). The kernel is given an empty tensor for whatever is left out."""
    empty = x[:0]

    def norm_argument(norm: Norm | None) -> tuple[object, ...]:
        norm = norm or Norm(empty, 0.0)
        return *as_bits(norm.weight), norm.eps, norm.offset

    branch = empty if branch is None else branch
    out = empty if out is None else out
    return bound(_add_norm_kernel(), x, branch, norm_argument(after), norm_argument(before), out)


def swiglu(gate: Tensor, up: Tensor) -> Launch:
    """gate = silu(gate) * up."""
    return bound(_swiglu_kernel(), gate.view(-1), up.view(-1))


@cache
def _add_norm_kernel() -> Kernel:
    def add_norm_rows(x: Any, branch: Any, after: Any, before: Any, out: Any) -> None:
        normed = np.empty(x.shape[1], np.float32)
        for row in range(len(branch)):
            _rms_norm(branch[row], after, normed)
            for i in range(len(normed)):
                x[row, i] += normed[i]
        for row in range(len(out)):
            _rms_norm(x[row], before, out[row])

    return compile_kernel(add_norm_rows)


@cache
def _swiglu_kernel() -> Kernel:
    def swiglu_values(gate: Any, up: Any) -> None:
        for i in range(len(gate)):
            gate[i] *= up[i] / (np.float32(1) + exp(-gate[i]))

    return compile_kernel(swiglu_values)


@inlined
def _rms_norm(x: Any, norm: Any, out: Any) -> None:
    """If the norm has no weight, x is only copied."""
    bits, kind, eps, offset = norm
    if len(bits) == 0:
        for i in range(len(x)):
            out[i] = x[i]
        return
    weight = widened(bits, kind)
    squares = np.float32(0)
    for i in range(len(x)):
        squares += x[i] * x[i]
    scale = np.float32(1 / np.sqrt(squares / len(x) + eps))
    for i in range(len(x)):
        out[i] = x[i] * scale * (weight[i] + np.float32(offset))
