"""Any packed format times float32 activations."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantized.formats.decoding import describe
from quantized.formats.matrix import Format, Matrix
from quantized.kernels.cpu.blocked import Blocked
from quantized.kernels.cpu.floats import as_bits
from quantized.kernels.cpu.launching import as_arrays, launch, share_threads
from quantized.kernels.cpu.panels import panel_for
from quantized.kernels.cpu.reader import lane_groups
from quantized.kernels.cpu.rounding import Rounding
from quantized.kernels.cpu.steps import Bytes, ByteSteps, FloatSteps
from quantized.kernels.cpu.sweep import product_kernel
from quantized.kernels.fused import Launch

BLOCKED_TOKENS = 48  # from here on, rounding the weights again pays for itself


class Product:
    """Activations keep 8 bits with one digit, 13 or more with two, and all with none. Only one may round levels."""

    def __init__(self, format: Format, digits: int) -> None:
        self._format, outline = format, describe(format.decode)
        self._read = {name: name in outline.read for name in format.period_bytes()}  # row by row
        levels, groups = Bytes.of(outline.levels, may_round=digits == 1) if digits else None, lane_groups(outline)
        panel = panel_for(format, careful=digits > 1) if digits else None
        self._blocked = Blocked(panel) if panel else None
        digits *= levels is not None
        steps = partial(ByteSteps, levels, digits, format, groups) if levels else partial(FloatSteps, format, groups)
        self._kernel = product_kernel(f"{format!r} {digits}", steps, crowded=levels is not None)
        factor, self._unit = (-1 if outline.offset else -levels.bias, levels.unit) if levels else (0, 1.0)
        self._rounding = Rounding(digits, outline.order, factor, groups)

    def __call__(self, x: Tensor, matrix: Matrix) -> Tensor:
        x, out = x.contiguous(), x.new_empty(len(x), matrix.shape[0])
        if self._blocked and len(x) >= BLOCKED_TOKENS:
            self._blocked(x, self._stored(matrix), self._scaling(matrix, 1.0), out)
        else:
            laid, turn = self._rounding(x), np.zeros(1, np.int64)
            scaling = self._scaling(matrix, self._unit)
            launch(self._kernel, self._stored(matrix), laid, x.shape[1], scaling, out, turn, share_threads())
        return out

    def bind(self, x: Tensor, products: Sequence[tuple[Matrix, Tensor]]) -> Launch:
        """The activations are rounded once for all the matrices."""
        lay_out, columns, threads = self._rounding.bind(x), x.shape[1], share_threads()
        arrays = [as_arrays((self._stored(matrix), self._scaling(matrix, self._unit), out)) for matrix, out in products]

        def multiply() -> None:
            laid = lay_out()
            for tensors, scaling, out in arrays:
                self._kernel(tensors, laid, columns, scaling, out, np.zeros(1, np.int64), threads)

        return multiply

    def _stored(self, matrix: Matrix) -> tuple[Tensor, ...]:
        flat = ((matrix.tensors[name].view(-1).view(torch.uint8), read) for name, read in self._read.items())
        return tuple(tensor.view(matrix.shape[0] if read else 1, -1) for tensor, read in flat)

    def _scaling(self, matrix: Matrix, unit: float) -> tuple[Any, ...]:
        name = self._format.row_scale
        return *as_bits(matrix.tensors[name] if name else torch.ones(1)), unit, self._format.divides


@cache
def product(format: Format, digits: int) -> Product:
    return Product(format, digits)
