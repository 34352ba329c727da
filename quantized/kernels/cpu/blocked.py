"""Any packed format times many tokens, near the peak of the integer multiplier.

Reading a format in place costs a conversion and two multiplications for every four integer ones. Here a period of a
panel's rows is decoded once, into one of the forms of `panels`, and then serves every token.
"""

import zlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from quantized.formats.decoding import GROUP, IN_ORDER, PERIOD, describe
from quantized.kernels.cpu.floats import widened
from quantized.kernels.cpu.launching import compiled, launch, share_threads, take_turn
from quantized.kernels.cpu.panels import BLOCK, BLOCK_GROUPS, BLOCKS, MAGIC, Depth, Grouped, Panel, block_groups
from quantized.kernels.cpu.sweep import Operand
from quantized.kernels.cpu.vectors import F32, I64, Avx2, Value, instruction_set

PANEL_ROWS = 96  # with their sums for 256 tokens, they stay in the second-level cache
TILE_VECTORS = 2  # of tokens
_FORMS: dict[int, Panel] = {}  # Numba can cache a kernel that closes over a number


def _vectors(b: ir.IRBuilder) -> Avx2:
    v = instruction_set()(b)
    assert isinstance(v, Avx2)
    return v


@intrinsic(prefer_literal=True)
def _decode_row(_: Any, key: Any, tensors: Any, panel: Any, place: Any) -> Any:
    """One period of it, into a panel of [blocks, rows, words]."""

    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[Value]) -> None:
        form, operand, v = _FORMS[key.literal_value], partial(Operand, context, b), _vectors(b)
        columns, row, step, slot = cgutils.unpack_tuple(b, values[3])
        matrix, target = list(map(operand, tensors, cgutils.unpack_tuple(b, values[1]))), operand(panel, values[2])
        left = b.sub(columns, b.mul(step, I64(PERIOD)))
        with b.if_else(b.icmp_signed(">=", left, I64(PERIOD))) as (whole, ragged):
            for branch, rest in ((whole, None), (ragged, left)):
                with branch:
                    for block, stores in enumerate(form.blocks(v, (matrix, columns, row, step, rest))):
                        for word, value in stores.items():
                            v.store(target.row(slot), I64(4 * (block * PANEL_ROWS * form.words + word)), value)

    return types.void(key, tensors, panel, types.UniTuple(types.int64, 4)), generate


@intrinsic(prefer_literal=True)
def _multiply(_: Any, key: Any, panel: Any, x: Any, sums: Any, place: Any) -> Any:
    """One block of a tile of rows, times a tile of tokens, added to their sums."""

    def generate(context: Any, b: ir.IRBuilder, _: Any, values: list[Value]) -> None:
        form, v = _FORMS[key.literal_value], _vectors(b)
        operands = (Operand(context, b, *pair) for pair in zip((panel, x, sums), values[1:], strict=False))
        places, vector_bytes = cgutils.unpack_tuple(b, values[4]), 4 * v.lanes
        weights, tokens, totals = (one.row(n) for one, n in zip(operands, places, strict=True))

        def line(number: Value, kind: ir.VectorType) -> list[Value]:
            at = b.mul(number, I64(TILE_VECTORS * vector_bytes))
            return [v.load(tokens, b.add(at, I64(t * vector_bytes)), kind) for t in range(TILE_VECTORS)]

        def broadcast(row: int, word: Value, kind: ir.Type) -> Value:
            at = b.mul(b.add(word, I64(row * form.words)), I64(4))
            return v.spread(b.load(b.bitcast(b.gep(weights, [at]), kind.as_pointer())), v.lanes)

        found, scales = form.sums(v, line, broadcast), line(I64(form.depth.words + 1), v.floats)
        for row, own in enumerate(found):
            for t, whole in enumerate(own):
                at = I64((row * TILE_VECTORS + t) * vector_bytes)
                scale = b.fmul(broadcast(row, I64(form.depth.words), F32), scales[t])
                v.store(totals, at, v.multiply_add(b.sitofp(whole, v.floats), scale, v.load(totals, at, v.floats)))

    return types.void(key, panel, x, sums, types.UniTuple(types.int64, 3)), generate


@cache
def _layout_kernel(depth: Depth) -> Callable[..., None]:
    stored, words, largest = np.int8 if depth.bits == 8 else np.int16, depth.words, depth.largest
    bias, weights_bias = depth.bias, depth.weights_bias

    def lay_out(x: Any, places: Any, groups: Any, paired: bool, out: Any) -> None:
        """Into [blocks, tiles, lines, tokens of a tile]. `groups` are those whose sums are wanted, in order."""
        blocks, tiles, _, width = out.shape
        for job in prange(tiles * blocks):
            tile, block = np.int64(job) // blocks, np.int64(job) % blocks
            rounded, sums = np.empty(BLOCK, stored), np.empty(BLOCK_GROUPS, np.int16)
            lines, packed, pairs = out[block, tile], rounded.view(np.int32), sums.view(np.int32)
            for lane in range(width):
                token = tile * width + lane
                values = x[min(token, len(x) - 1), block * BLOCK : (block + 1) * BLOCK]
                bits, top, total = values.view(np.int32), np.int32(0), np.int32(0)
                for i in range(len(bits)):
                    top = max(top, np.int32(bits[i] & 0x7FFFFFFF))
                scale = np.int32(top).view(np.float32) / np.float32(largest) + np.float32(1e-36)
                inverse = np.float32(1) / scale
                for i in range(len(values)):
                    whole = np.int32(np.float32(values[i] * inverse + np.float32(MAGIC)).view(np.int32) - 0x4B400000)
                    rounded[i], total = whole, np.int32(total + whole)
                for i in range(len(values), BLOCK):
                    rounded[i] = 0
                for at, group in enumerate(groups):
                    sums[at] = 0
                    for i in range(GROUP):
                        sums[at] += rounded[group * GROUP + i]
                for pair in range(len(groups) // 2):
                    lines[words + 2 + pair, lane] = pairs[pair]
                for i in range(0, BLOCK * paired, 8):  # even columns, then odd ones
                    b, c, d, e, f, g = rounded[i + 1 : i + 7]
                    for at, moved in enumerate((c, e, g, b, d, f)):
                        rounded[i + 1 + at] = moved
                for word in range(words):
                    lines[places[word], lane] = packed[word] ^ bias * 0x01010101
                lines[words, lane], lines[words + 1, lane] = -weights_bias * total, np.float32(scale).view(np.int32)

    return compiled(lay_out, f"{depth.bits}_{bias}", exact=True)


def _product_kernel(form: Panel) -> Callable[..., None]:
    key, height, line = zlib.crc32(repr(form).encode()), form.rows, form.words
    _FORMS[key] = form

    def blocked(tensors: Any, x: Any, columns: int, scaling: Any, out: Any, turn: Any, threads: int) -> None:
        (tokens, rows), (blocks, tiles, lines, width) = out.shape, x.shape
        (bits, kind, unit, divides), flat = scaling, x.reshape(blocks * tiles, lines * width)
        scales = widened(bits, kind)
        for _ in prange(threads):
            panel, sums = (
                np.empty((BLOCKS * PANEL_ROWS, line), np.int32),
                np.empty((tiles * PANEL_ROWS, width), np.float32),
            )
            while True:
                first = take_turn(turn) * PANEL_ROWS
                if first >= rows:
                    break
                count = min(PANEL_ROWS, rows - first)
                sums.fill(0)
                for step in range(blocks // BLOCKS):
                    for row in range(count):
                        _decode_row(key, tensors, panel, (columns, first + row, step, row))
                    for tile in range(tiles):
                        for row in range(0, count, height):
                            for block in range(BLOCKS):
                                at = (
                                    block * PANEL_ROWS + row,
                                    (step * BLOCKS + block) * tiles + tile,
                                    tile * PANEL_ROWS + row,
                                )
                                _multiply(key, panel, flat, sums, at)
                for row in range(count):
                    scale = scales[min(first + row, len(scales) - 1)]
                    factor = np.float32(unit / scale if divides else unit * scale)
                    for tile in range(tiles):
                        for lane in range(width):
                            sums[tile * PANEL_ROWS + row, lane] *= factor
                for token in range(tokens):
                    own, target = sums[token // width * PANEL_ROWS :, token % width], out[token, first:]
                    for row in range(count):
                        target[row] = own[row]

    return compiled(blocked, str(key), exact=True)


class Blocked:
    def __init__(self, form: Panel) -> None:
        self._lay_out, self._kernel = _layout_kernel(form.depth), _product_kernel(form)
        words, outline, groups = form.depth.words, describe(form.format.decode), block_groups()[:BLOCK_GROUPS]
        each, as_stored = words // BLOCK_GROUPS, isinstance(form, Grouped)
        places = np.array([word % each * BLOCK_GROUPS + groups.index(word // each) for word in range(words)])
        summed = np.array(groups if as_stored and outline.offset else (), np.int64)
        self._layout = places, summed, as_stored and outline.order != IN_ORDER
        self._tile = words + 2 + len(summed) // 2, TILE_VECTORS * instruction_set().lanes

    def __call__(self, x: Tensor, tensors: tuple[Tensor, ...], scaling: tuple[Any, ...], out: Tensor) -> None:
        shape = -(-x.shape[1] // PERIOD) * BLOCKS, -(-len(x) // self._tile[1]), *self._tile
        launch(self._lay_out, x, *self._layout, laid := x.new_empty(shape, dtype=torch.int32))
        launch(self._kernel, tensors, laid, x.shape[1], scaling, out, np.zeros(1, np.int64), share_threads())
