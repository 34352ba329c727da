"""The few vector operations that the kernels need, for each instruction set.

LLVM aborts the process when it meets an intrinsic that the target lacks, so the choice is made from the features
of the very target that Numba compiles for (which NUMBA_CPU_FEATURES can narrow), never from the host's name.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

Value = Any  # an llvmlite IR value
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()


class Portable:
    """Lane-wise arithmetic on 128 bits, which LLVM lowers well for SSE2 and NEON alike. The others refine it."""

    name = "portable"
    lanes = 4  # of 32 bits
    registers = 16
    unzipped: tuple[int, ...] = (0, 1, 2, 3)  # the order in which `unzip` leaves its elements

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.b = builder
        self.floats = ir.VectorType(F32, self.lanes)
        self.ints = ir.VectorType(I32, self.lanes)
        self.shorts = ir.VectorType(I16, 2 * self.lanes)
        self.bytes = ir.VectorType(I8, 4 * self.lanes)

    def call(self, name: str, returns: ir.Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(returns, [argument.type for argument in arguments])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, signature, name), arguments)

    def load(self, base: Value, offset: Value, kind: ir.VectorType, count: Value | None = None) -> Value:
        """The vector `offset` bytes past `base`. With `count`, later elements are zero and are not touched."""
        address = self.b.bitcast(self.b.gep(base, [offset]), kind.as_pointer())
        if count is None:
            return self.b.load(address, align=1)
        indices = ir.Constant(ir.VectorType(I32, kind.count), list(range(kind.count)))
        mask = self.b.icmp_signed("<", indices, self.spread(self.b.trunc(count, I32), kind.count))
        name = f"llvm.masked.load.v{kind.count}{kind.element.intrinsic_name}.p0"
        return self.call(name, kind, address, I32(1), mask, ir.Constant(kind, None))

    def store(self, base: Value, offset: Value, value: Value) -> None:
        self.b.store(value, self.b.bitcast(self.b.gep(base, [offset]), value.type.as_pointer()), align=1)

    def prefetch(self, base: Value, offset: Value) -> None:
        read, second_level, data = I32(0), I32(2), I32(1)  # the first level is full of activations
        self.call("llvm.prefetch.p0", ir.VoidType(), self.b.gep(base, [offset]), read, second_level, data)

    def pick(self, first: Value, second: Value, indices: Sequence[int]) -> Value:
        """Elements of the two vectors laid end to end."""
        return self.b.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(indices)), list(indices)))

    def unzip(self, pairs: Value) -> list[Value]:
        """The low and the high halves of `lanes` 64-bit elements, as two vectors."""
        words = self.b.bitcast(pairs, ir.VectorType(I32, 2 * self.lanes))
        return [self.pick(words, words, [2 * element + half for element in self.unzipped]) for half in (0, 1)]

    def spread(self, scalar: Value, count: int) -> Value:
        vector = self.b.insert_element(ir.Constant(ir.VectorType(scalar.type, count), None), scalar, I32(0))
        return self.pick(vector, vector, [0] * count)

    def multiply_add(self, a: Value, b: Value, c: Value) -> Value:
        return self.call(f"llvm.fmuladd.v{self.lanes}f32", self.floats, a, b, c)

    def reduce(self, combine: Callable[[Value, Value], Value], vector: Value) -> Value:
        """Pairwise, and so in a fixed order."""
        while (half := vector.type.count // 2) >= 1:
            vector = combine(self.pick(vector, vector, range(half)), self.pick(vector, vector, range(half, 2 * half)))
        return self.b.extract_element(vector, I32(0))

    def dot(self, unsigned: Sequence[Value], signed: Sequence[Value], start: Value) -> Value:
        """`start` plus, in each 32-bit lane, the products of that lane's bytes over four pairs of vectors.

        Eight products are summed in 16 bits, so `unsigned` must not exceed 32.
        """
        b, eight, sixteen = self.b, self.shorts(8), self.ints(16)
        sums = self.shorts(None)
        for w, x in zip(unsigned, signed, strict=True):
            w, x = b.bitcast(w, self.shorts), b.bitcast(x, self.shorts)
            sums = b.add(sums, b.mul(b.and_(w, self.shorts(0xFF)), b.ashr(b.shl(x, eight), eight)))
            sums = b.add(sums, b.mul(b.lshr(w, eight), b.ashr(x, eight)))
        sums = b.bitcast(sums, self.ints)
        return b.add(start, b.add(b.ashr(b.shl(sums, sixteen), sixteen), b.ashr(sums, sixteen)))


class Avx2(Portable):
    name = "avx2"
    lanes = 8
    unzipped: tuple[int, ...] = (0, 1, 4, 5, 2, 3, 6, 7)  # natural order would have to cross the 128-bit halves

    def look_up(self, table: Sequence[int], values: Value) -> Value:
        """table[n & 15] for each byte n."""
        nibbles = self.b.and_(values, self.bytes(15))
        return self.call("llvm.x86.avx2.pshuf.b", self.bytes, self.bytes(list(table) * 2), nibbles)

    def dot(self, unsigned: Sequence[Value], signed: Sequence[Value], start: Value) -> Value:
        sums = self.shorts(None)
        for w, x in zip(unsigned, signed, strict=True):
            sums = self.b.add(sums, self.call("llvm.x86.avx2.pmadd.ub.sw", self.shorts, w, x))
        return self.b.add(start, self.call("llvm.x86.avx2.pmadd.wd", self.ints, sums, self.shorts(1)))


class Avx512(Avx2):
    name = "avx512-vnni"
    lanes = 16
    registers = 32
    unzipped = tuple(range(16))

    def look_up(self, table: Sequence[int], values: Value) -> Value:
        # This shuffle reads six bits of each byte, so a repeated table saves the mask.
        return self.call("llvm.x86.avx512.permvar.qi.512", self.bytes, self.bytes(list(table) * 4), values)

    def dot(self, unsigned: Sequence[Value], signed: Sequence[Value], start: Value) -> Value:
        for w, x in zip(unsigned, signed, strict=True):
            # LLVM 22 retyped these operands as bytes, and upgrades the older spelling when it parses it.
            w, x = self.b.bitcast(w, self.ints), self.b.bitcast(x, self.ints)
            start = self.call("llvm.x86.avx512.vpdpbusd.512", self.ints, start, w, x)
        return start


def target_features() -> set[str]:
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return {feature[1:] for feature in features.split(",") if feature.startswith("+")}


@cache
def instruction_set() -> type[Portable]:
    features = target_features()
    if {"avx512f", "avx512bw", "avx512vl", "avx512vnni", "avx512vbmi", "f16c"} <= features:
        return Avx512
    return Avx2 if {"avx2", "fma", "f16c"} <= features else Portable
