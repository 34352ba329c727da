"""The two forms in which `blocked` keeps a panel of decoded weights: how each is written, and how it is multiplied.

Activations have one scale for each *block* of 128 columns, and a token in each lane. A block of them is a run of
*lines*: its words, by their place in a group and then by group; a starting sum; its scale; and, where weights have
offsets, its groups' sums. A block of a row of weights has its words in the same order, its scale, and what a form adds.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

from llvmlite import ir
from numba.core import cgutils

from quantized.formats.decoding import GROUP, PERIOD, describe
from quantized.formats.matrix import Format
from quantized.kernels.cpu.reader import lane_groups
from quantized.kernels.cpu.steps import Bytes, ByteSteps, FloatSteps
from quantized.kernels.cpu.sweep import Operand
from quantized.kernels.cpu.vectors import I16, I32, I64, Avx2, Value, instruction_set

BLOCK = 128
BLOCKS, BLOCK_GROUPS = PERIOD // BLOCK, BLOCK // GROUP
MAGIC = 1.5 * 2**23  # adding it rounds to the nearest integer, and leaves that in the low bits
AHEAD_BYTES = 256  # to prefetch: the next periods of the row

Source = tuple[list[Operand], Value, Value, Value, Value | None]  # tensors, columns, row, step and `left`
Stores = dict[int, Value]  # for one block, by the first word
Line = Callable[[Value, ir.VectorType], list[Value]]  # loads one, as a vector for each run of tokens
Broadcast = Callable[[int, Value, ir.Type], Value]  # loads a row's word


@dataclass(frozen=True)
class Depth:
    """Of activations."""

    bits: int
    largest: int  # so that a block's products fit 32 bits
    bias: int = 0  # bytes must be unsigned on one side: this one,
    weights_bias: int = 0  # or the other

    @property
    def words(self) -> int:
        return BLOCK * self.bits // 32


BYTES, UNSIGNED_BYTES, WORDS = Depth(8, 127, weights_bias=128), Depth(8, 127, bias=128), Depth(16, 4095)


@dataclass(frozen=True)
class Rerounded:
    """Weights are rounded as activations are, so a block is nothing but integer products.

    As bytes, the error of 0.6% on each side is a fifteenth of what 4-bit weights already have.
    """

    format: Format
    depth: Depth

    @property
    def rows(self) -> int:
        """Whose sums for two vectors of tokens stay in registers."""
        return 12 if instruction_set().registers > 16 else 4

    @property
    def words(self) -> int:
        return self.depth.words + BLOCK_GROUPS  # the scale, and padding

    def blocks(self, v: Avx2, source: Source) -> Iterator[Stores]:
        (tensors, columns, *place), b, depth = source, v.b, self.depth
        steps = FloatSteps(self.format, block_groups(), v, tensors, tensors[0], columns, ahead=AHEAD_BYTES)
        order, each, vectors = describe(self.format.decode).order, 32 // depth.bits, steps.weights(*place)
        for _ in range(steps.parts):
            values = [value for _ in range(GROUP // 4) for value in next(vectors)]
            scale = _scale(v, values, depth.largest)
            inverse, words = b.fdiv(v.floats(1.0), scale), []
            for first in range(0, GROUP, each):
                words.append(v.ints(None))
                for at in range(each):
                    field = _rounded(v, values[order.index(first + at)], inverse, depth.bits, depth.weights_bias)
                    words[-1] = b.or_(words[-1], b.shl(field, v.ints(depth.bits * at)))
            for lane in range(0, v.lanes, BLOCK_GROUPS):
                stores = {BLOCK_GROUPS * number: _block(v, word, lane) for number, word in enumerate(words)}
                yield stores | {depth.words: b.extract_element(scale, I32(lane))}

    def sums(self, v: Avx2, line: Line, broadcast: Broadcast) -> list[list[Value]]:
        b, starts = v.b, line(I64(self.depth.words), v.ints)
        slots = [[cgutils.alloca_once_value(b, start) for start in starts] for _ in range(self.rows)]
        with cgutils.for_range(b, I64(self.depth.words)) as loop:
            inputs = line(loop.index, v.ints)
            for row, own in enumerate(slots):
                weight = broadcast(row, loop.index, I32)
                for x, slot in zip(inputs, own, strict=True):
                    start = b.load(slot)
                    b.store(v.dot([weight], [x], start) if self.depth is BYTES else v.dot_words(weight, x, start), slot)
        return [[b.load(slot) for slot in own] for own in slots]


@dataclass(frozen=True)
class Grouped:
    """Without VNNI, products of bytes are summed in 16 bits, and so cannot take whole bytes on both sides.

    Small levels are kept as they are, and their groups' scales become 13-bit integers. The instruction that widens the
    sums applies those for nothing.
    """

    format: Format
    levels: Bytes

    depth, words = UNSIGNED_BYTES, 48
    widest_level = 16  # eight of its products with 255 fit
    START, OFFSETS, SCALES = 33, 36, 40  # after the codes and the block's own scale

    @property
    def rows(self) -> int:
        return 6 if instruction_set().registers > 16 else 3

    def blocks(self, v: Avx2, source: Source) -> Iterator[Stores]:
        (tensors, columns, *place), b = source, v.b
        reading = self.format, block_groups(), v, tensors, tensors[0], columns
        steps = ByteSteps(self.levels, 1, *reading, ahead=AHEAD_BYTES)
        for planes, decoded in steps.weights(*place):
            planes = [b.sub(plane, v.bytes(self.levels.bias)) for plane in planes]
            scales = b.fmul(decoded.scale.value if decoded.scale else v.floats(1.0), v.floats(self.levels.unit))
            offsets = [b.fneg(decoded.offset.value)] if decoded.offset else []
            # An offset may be 8 times the largest scale, and still fit 16 bits.
            scale = _scale(v, [scales, *(b.fmul(one, v.floats(1 / 8)) for one in offsets)], WORDS.largest)
            inverse = b.fdiv(v.floats(1.0), scale)
            whole = _rounded(v, scales, inverse, 16)
            doubled, sums = b.or_(whole, b.shl(whole, v.ints(16))), v.shorts(None)
            for plane in planes:
                sums = v.dot_bytes(v.bytes(self.depth.bias), plane, sums)
            starts = b.neg(v.dot_words(sums, doubled, v.ints(None)))
            for lane in range(0, v.lanes, BLOCK_GROUPS):
                stores = {BLOCK_GROUPS * number: _block(v, plane, lane) for number, plane in enumerate(planes)}
                stores[self.depth.words] = b.extract_element(scale, I32(lane))
                stores[self.START] = v.reduce(b.add, _block(v, starts, lane))
                stores[self.SCALES] = _block(v, doubled, lane)
                for one in offsets:
                    own = _block(v, _rounded(v, one, inverse, 16), lane)
                    stores[self.OFFSETS] = b.trunc(own, ir.VectorType(I16, BLOCK_GROUPS))
                yield stores

    def sums(self, v: Avx2, line: Line, broadcast: Broadcast) -> list[list[Value]]:
        b, rows, across = v.b, range(self.rows), range(2)
        slots = [[cgutils.alloca_once_value(b, broadcast(row, I64(self.START), I32)) for _ in across] for row in rows]

        def add(row: int, weight: Value, inputs: list[Value]) -> None:
            for x, slot in zip(inputs, slots[row], strict=True):
                b.store(v.dot_words(weight, x, b.load(slot)), slot)

        with cgutils.for_range(b, I64(BLOCK_GROUPS)) as group:
            narrow = [[v.shorts(None)] * len(across) for _ in rows]
            for first in range(0, self.depth.words, BLOCK_GROUPS):
                inputs = line(word := b.add(group.index, I64(first)), v.ints)
                for row in rows:
                    weight = broadcast(row, word, I32)
                    narrow[row] = [v.dot_bytes(x, weight, sums) for x, sums in zip(inputs, narrow[row], strict=True)]
            for row in rows:
                add(row, broadcast(row, b.add(group.index, I64(self.SCALES)), I32), narrow[row])
        if describe(self.format.decode).offset:
            for pair, row in product(range(BLOCK_GROUPS // 2), rows):
                add(row, broadcast(row, I64(self.OFFSETS + pair), I32), line(I64(self.depth.words + 2 + pair), v.ints))
        return [[b.load(slot) for slot in own] for own in slots]


Panel = Rerounded | Grouped


def panel_for(format: Format, careful: bool) -> Panel | None:
    v, levels = instruction_set(), Bytes.of(describe(format.decode).levels, may_round=False)
    if v.lanes < BLOCK_GROUPS:
        return None
    if v.widest_code == 255 or careful:
        return Rerounded(format, WORDS if careful else BYTES)
    small = levels and max(levels.bias, levels.largest - levels.bias) <= Grouped.widest_level
    return Grouped(format, levels) if levels and small else Rerounded(format, WORDS)


def block_groups() -> tuple[int, ...]:
    """Which group each lane takes. A block's must lie together."""
    return lane_groups() if instruction_set().lanes == BLOCK_GROUPS else tuple(range(PERIOD // GROUP))


def _block(v: Avx2, vector: Value, lane: int) -> Value:
    """The 32-bit lanes of the block that starts at this one."""
    words = v.b.bitcast(vector, v.ints)
    return v.pick(words, words, range(lane, lane + BLOCK_GROUPS))


def _scale(v: Avx2, values: list[Value], largest: int) -> Value:
    """In each lane, what brings the largest magnitude of its block to `largest`."""
    b, top = v.b, v.ints(None)
    for value in values:  # as integers, among which NaN is largest, so that it reaches the scale and shows
        top = v.larger(top, b.and_(b.bitcast(value, v.ints), v.ints(0x7FFFFFFF)))
    for bit in (1, 2, 4):
        top = v.larger(top, v.pick(top, top, [lane ^ bit for lane in range(v.lanes)]))
    return v.multiply_add(b.bitcast(top, v.floats), v.floats(1 / largest), v.floats(1e-36))


def _rounded(v: Avx2, value: Value, inverse: Value, bits: int, bias: int = 0) -> Value:
    return v.b.and_(v.b.bitcast(v.multiply_add(value, inverse, v.floats(MAGIC + bias)), v.ints), v.ints(2**bits - 1))
