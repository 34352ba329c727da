"""The loop nest of a CPU product for a few tokens. A kernel supplies only what happens in one step along a row.

Each output is one accumulator that is fed in column order, so its value does not depend on how many tokens were
multiplied together, nor on the number of threads.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from quantized.kernels.cpu.floats import FLOAT32, as_bits, float_at, helper
from quantized.kernels.cpu.jit.launching import Kernel, compile_kernel
from quantized.kernels.cpu.jit.threads import fork, next_job
from quantized.kernels.cpu.vectors import I64, WORD_BYTES, Operand, Portable, Value, instruction_set, unpack_operands

PANEL_ROWS = 24  # few enough to stay in a thread's cache while all tokens pass
TILE_TOKENS = 4
# Jobs are short, since every thread waits for the last of them.
JOBS_PER_THREAD = 16
MOST_JOB_PANELS = 16
PREFETCH_BYTES = 8192  # measured on Zen 4 and Zen 5: decoding loses a quarter or more of its speed with 512

Scaling = tuple[Tensor, int, float, bool]


class Steps(Protocol):
    """An inner loop. `remaining` is None on a whole step. On a row's ragged last, it counts the columns that are left.

    A step may be in parts, each of which is used up before the next is decoded, to spare registers.
    """

    step_columns: int

    def weights(self, row: Value, step: Value, remaining: Value | None) -> Iterator[Any]: ...
    def activations(self, token: Value, step: Value, remaining: Value | None) -> Iterator[Any]: ...
    def accumulate(self, weights: Any, activations: Any, sums: Value) -> Value: ...


# (vector operations, the matrix's tensors, the activations, the number of columns)
MakeSteps = Callable[[Portable, list[Operand], Operand, Value], Steps]


def row_scaling(scales: Tensor | None = None, unit: float = 1.0, divides: bool = False) -> Scaling:
    """Each output is multiplied by `unit`, and multiplied or divided by its row's scale. One scale may serve all."""
    bits, kind = as_bits(torch.ones(1) if scales is None else scales)
    return bits, kind, unit, divides


@helper
def row_factor(scaling: Any, row: int) -> Any:
    bits, kind, unit, divides = scaling
    count = len(bits) // 2 if kind == FLOAT32 else len(bits)
    scale = float_at(bits, kind, row if row < count else count - 1)
    return np.float32(unit / scale if divides else unit * scale)


def sweep_kernel(make_steps: MakeSteps, variant: object, made_from: Iterable[type], crowded: bool = False) -> Kernel:
    """A kernel that fills out [tokens, rows]. `variant` and `made_from` describe the steps to `compile_kernel`.

    A `crowded` step needs most of 16 registers for one row, and has enough independent work to keep the core busy.
    """
    few_registers = instruction_set().registers <= 16
    height = 2 if few_registers else 3
    lone_height = 1 if crowded and few_registers else height
    multiply_tile = _tile_intrinsic(make_steps, height, TILE_TOKENS)
    multiply_lone_token = _tile_intrinsic(make_steps, lone_height, 1)

    def sweep(queue: int, tensors: Any, x: Any, columns: int, scaling: Any, out: Any, threads: int) -> None:
        if fork(queue):
            return
        tokens, rows = out.shape
        job_panels = rows // (threads * JOBS_PER_THREAD * PANEL_ROWS)
        job_rows = max(1, min(job_panels, MOST_JOB_PANELS)) * PANEL_ROWS
        while True:
            first = next_job(queue) * job_rows
            if first >= rows:
                return
            stop = min(first + job_rows, rows)
            for panel in range(first, stop, PANEL_ROWS):
                for token in range(0, tokens - 1, TILE_TOKENS):
                    for row in range(panel, min(panel + PANEL_ROWS, stop), height):
                        multiply_tile(tensors, x, out, (columns, row, 1, token))
            if tokens % TILE_TOKENS == 1:
                # A lone token, as in decoding. Rows far apart share its loads, and each reads memory in a long run.
                stride = -(-(stop - first) // lone_height)
                for row in range(first, first + stride):
                    multiply_lone_token(tensors, x, out, (columns, row, stride, tokens - 1))
            for row in range(first, stop):
                factor = row_factor(scaling, row)
                for token in range(tokens):
                    out[token, row] *= factor

    return compile_kernel(sweep, (variant, crowded), made_from, threaded=True, exact=True)


def _tile_intrinsic(make_steps: MakeSteps, height: int, width: int) -> Any:
    """Multiplies `height` rows by `width` tokens. Where that overhangs the matrix, it repeats the last row or token."""

    @intrinsic
    def multiply_tile(_: Any, tensors: Any, x: Any, out: Any, place: Any) -> Any:
        """`place` is the number of columns, the first row, the stride between rows, and the first token."""

        def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[Value]) -> None:
            v = instruction_set()(b)
            columns, first_row, stride, first_token = cgutils.unpack_tuple(b, values[3])
            matrix = unpack_operands(context, b, tensors, values[0])
            result = Operand(context, b, out, values[2])
            steps = make_steps(v, matrix, Operand(context, b, x, values[1]), columns)
            rows = _clamped_range(v, first_row, stride, height, result.shape[1])
            tokens = _clamped_range(v, first_token, I64(1), width, result.shape[0])
            _emit_tile(v, steps, columns, result, rows, tokens)

        return types.void(tensors, x, out, types.UniTuple(types.int64, 4)), generate

    return multiply_tile


def _clamped_range(v: Portable, first: Value, stride: Value, count: int, stop: Value) -> list[Value]:
    b = v.b
    indices = (b.add(first, b.mul(stride, I64(i))) for i in range(count))
    return [v.call("llvm.smin.i64", I64, index, b.sub(stop, I64(1))) for index in indices]


def _emit_tile(v: Portable, steps: Steps, columns: Value, out: Operand, rows: list[Value], tokens: list[Value]) -> None:
    """Compute out[tokens, rows] with every accumulator in a register."""
    b = v.b
    sums = [[cgutils.alloca_once_value(b, v.floats(None)) for _ in rows] for _ in tokens]

    def emit_step(step: Value, remaining: Value | None) -> None:
        token_parts = [steps.activations(token, step, remaining) for token in tokens]
        row_parts = [steps.weights(row, step, remaining) for row in rows]
        for weights_by_row in zip(*row_parts, strict=True):
            for parts, token_sums in zip(token_parts, sums, strict=True):
                activations = next(parts)
                for weights, slot in zip(weights_by_row, token_sums, strict=True):
                    b.store(steps.accumulate(weights, activations, b.load(slot)), slot)

    whole_steps = b.udiv(columns, I64(steps.step_columns))
    remaining = b.urem(columns, I64(steps.step_columns))
    with cgutils.for_range(b, whole_steps) as loop:
        emit_step(loop.index, None)
    with b.if_then(b.icmp_unsigned("!=", remaining, I64(0))):
        emit_step(whole_steps, remaining)
    for token, token_sums in zip(tokens, sums, strict=True):
        for row, slot in zip(rows, token_sums, strict=True):
            v.store(out.row(token), b.mul(row, I64(WORD_BYTES)), v.reduce(b.fadd, b.load(slot)))
