"""The loop nest that all CPU products share. A format supplies only what happens in one step along a row.

Each output is one accumulator that is fed in column order, so its value does not depend on how many tokens were
multiplied together, nor on the number of threads.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, Protocol

import numba
import torch
from llvmlite import ir
from numba import njit, prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from quantized.kernels.cpu.vectors import I8, I64, Portable, Value, instruction_set

PANEL_ROWS = 24  # a thread's unit of work: few enough rows to stay in its cache while all tokens pass
PREFETCH_BYTES = 8192  # measured on Zen 4 and Zen 5: decoding loses a quarter or more of its speed with 512


class Operand:
    """A C-contiguous array, seen from generated code."""

    def __init__(self, context: Any, builder: ir.IRBuilder, kind: Any, value: Value) -> None:
        self.b, array = builder, context.make_array(kind)(context, builder, value)
        self.data = builder.bitcast(array.data, I8.as_pointer())
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        self.row_bytes = builder.mul(array.itemsize, self.shape[-1])

    def row(self, index: Value) -> Value:
        return self.b.gep(self.data, [self.b.mul(index, self.row_bytes)])


class Steps(Protocol):
    """A format's inner loop. `left` is None on a whole step; on a row's last, it counts the columns that remain."""

    columns: Value
    step_columns: int

    def weights(self, row: Value, step: Value, left: Value | None) -> Any: ...
    def activations(self, token: Value, step: Value, left: Value | None) -> Any: ...
    def accumulate(self, weights: Any, activations: Any, sums: Value) -> Value: ...
    def finish(self, total: Value) -> Value: ...


def _emit_tile(v: Portable, steps: Steps, out: Operand, rows: list[Value], tokens: list[Value]) -> None:
    """Compute out[tokens, rows] with every accumulator in a register."""
    b = v.b
    sums = [[cgutils.alloca_once_value(b, v.floats(None)) for _ in rows] for _ in tokens]

    def advance(step: Value, left: Value | None) -> None:
        weights = [steps.weights(row, step, left) for row in rows]
        for token, token_sums in zip(tokens, sums, strict=True):
            activations = steps.activations(token, step, left)
            for row_weights, slot in zip(weights, token_sums, strict=True):
                b.store(steps.accumulate(row_weights, activations, b.load(slot)), slot)

    whole, left = b.udiv(steps.columns, I64(steps.step_columns)), b.urem(steps.columns, I64(steps.step_columns))
    with cgutils.for_range(b, whole) as loop:
        advance(loop.index, None)
    with b.if_then(b.icmp_unsigned("!=", left, I64(0))):
        advance(whole, left)
    for (t, token), (r, row) in product(enumerate(tokens), enumerate(rows)):
        v.store(out.row(token), b.mul(row, I64(4)), steps.finish(v.reduce(b.fadd, b.load(sums[t][r]))))


@intrinsic(prefer_literal=True)
def _tile(_: Any, operands: Any, out: Any, row: Any, stride: Any, token: Any, height: Any, width: Any) -> Any:
    """`height` rows, `stride` apart, by `width` tokens. Where that overhangs the matrix, it repeats the last."""

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: list[Value]) -> None:
        operand = partial(Operand, context, builder)

        def run(first: Value, stride: Value, length: int, end: Value) -> list[Value]:
            numbers = (builder.add(first, builder.mul(stride, I64(i))) for i in range(length))
            return [v.call("llvm.smin.i64", I64, number, builder.sub(end, I64(1))) for number in numbers]

        v = instruction_set()(builder)
        make_steps: Callable[..., Steps] = operands.instance_class.steps()
        steps = make_steps(v, *map(operand, operands, cgutils.unpack_tuple(builder, values[0])))
        result = operand(out, values[1])
        rows = run(values[2], values[3], height.literal_value, result.shape[1])
        _emit_tile(v, steps, result, rows, run(values[4], I64(1), width.literal_value, result.shape[0]))

    return types.void(operands, out, types.int64, types.int64, types.int64, height, width), generate


TILE_ROWS, TILE_TOKENS = (3, 4) if instruction_set().registers > 16 else (2, 4)


@njit(nogil=True)
def _panel(operands: Any, out: Any, first: int) -> None:
    tokens, last = out.shape[0], min(first + PANEL_ROWS, out.shape[1])
    for token in range(0, tokens - 1, TILE_TOKENS):
        for row in range(first, last, TILE_ROWS):
            _tile(operands, out, row, 1, token, TILE_ROWS, TILE_TOKENS)


@njit(parallel=True, nogil=True)
def sweep(operands: Any, out: Any) -> None:
    """Fill out [tokens, rows]. `operands` is a NamedTuple of arrays whose class names its `steps`."""
    tokens, rows = out.shape
    if tokens > 1:
        for panel in prange(-(-rows // PANEL_ROWS)):
            _panel(operands, out, panel * PANEL_ROWS)
    if tokens % TILE_TOKENS == 1:
        # A lone token, as in decoding. Rows far apart share its loads, and each reads memory in one long run.
        stride = -(-rows // TILE_ROWS)
        for row in prange(stride):
            _tile(operands, out, row, stride, tokens - 1, TILE_ROWS, 1)


def launch(kernel: Callable[..., None], *arguments: object) -> None:
    """Run on as many threads as torch does. They share an OpenMP pool, which is slow to change size."""
    threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    if numba.get_num_threads() != threads:  # a setting of the calling thread
        numba.set_num_threads(threads)
    kernel(*(value.numpy() if isinstance(value, torch.Tensor) else value for value in arguments))
