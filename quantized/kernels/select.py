"""Which kernel multiplies which matrix. Numba, Triton and bitsandbytes are slow to import, and so imported late."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

from quantized.dense import Dense
from quantized.kernels import twin
from quantized.kernels.fused import Launch
from quantized.kernels.gpu import TILE_VALUES as GPU_TILE_VALUES
from quantized.kernels.products import bound_products
from quantized.kernels.splits import MAX_ROWS
from quantized.kernels.twin import Matmul
from quantized.kernels.verify import verified
from quantized.matrix import Format, Matrix, random_matrix
from quantized.nf4 import NF4

SAMPLE_ROWS = 48
SAMPLE_TOKENS = (1, 6, 33, 65)  # one in each range that some kernel treats differently


def family(device: torch.device) -> str:
    """The package that has a device's kernels."""
    return "cpu" if device.type == "cpu" else "gpu"


class Kernels:
    """The products for one device and activation dtype. With `exact`, no kernel rounds its activations."""

    def __init__(self, device: torch.device, dtype: torch.dtype, exact: bool) -> None:
        self.device, self.dtype, self.exact = device, dtype, exact
        self._checked: dict[tuple[Format, int, bool], Matmul] = {}
        self._failed: set[Format] = set()

    def matmul_for(self, format: Format, columns: int, careful: bool = False) -> Matmul:
        """A careful product keeps 15 bits or more of float32 activations, where others may keep 8."""
        on_cpu = family(self.device) == "cpu"
        if isinstance(format, Dense) and format.dtype in (self.dtype, torch.float32):
            return _NATIVE
        if not (format.decodes(columns) or (on_cpu and isinstance(format, Dense))) or format in self._failed:
            return twin.matmul
        key = format, columns, careful and on_cpu  # Triton compiles for each width
        if key not in self._checked:
            kernel = self._verified(type(format).__name__, lambda: self._build(*key), format, columns)
            if kernel is twin.matmul:
                self._failed.add(format)  # one warning is enough
            elif isinstance(format, NF4) and not on_cpu and find_spec("bitsandbytes"):
                theirs = self._verified("bitsandbytes", lambda: self._bitsandbytes(format, kernel), format, columns)
                kernel = kernel if theirs is twin.matmul else theirs
            self._checked[key] = kernel
        return self._checked[key]

    def _build(self, format: Format, columns: int, careful: bool) -> Matmul:
        if family(self.device) == "gpu":
            from quantized.kernels.gpu.packed import product

            return product(format, columns, self.device)
        from quantized.kernels.cpu import dense, packed

        if isinstance(format, Dense):
            return dense.product(format, careful or self.exact)
        return packed.product(format, 0 if self.exact else 1 + careful)

    def _bitsandbytes(self, format: NF4, otherwise: Matmul) -> Matmul:
        from quantized.kernels.gpu.bitsandbytes import product

        return product(format, self.device, otherwise)

    def _verified(self, name: str, build: Callable[[], Matmul], format: Format, columns: int) -> Matmul:
        fallback: Matmul = twin.matmul
        kernel = verified(name, build, fallback, self._samples(format, columns))
        if self.exact or not hasattr(kernel, "bind"):
            return kernel
        few = [sample for sample in self._samples(format, columns) if len(sample[0]) <= MAX_ROWS]
        stacked, plain = partial(_stacked, kernel), partial(_stacked, fallback)
        return kernel if verified(name, lambda: stacked, plain, few) is stacked else fallback

    def _samples(self, format: Format, columns: int) -> list[tuple[Tensor, Matrix]]:
        x = torch.randn(max(SAMPLE_TOKENS), columns, generator=torch.Generator().manual_seed(0))
        matrix = random_matrix(format, (SAMPLE_ROWS, columns)).to(self.device)
        return [(x[:tokens].to(self.device, self.dtype), matrix) for tokens in SAMPLE_TOKENS]


def workspace_bytes(device: torch.device, dtype: torch.dtype) -> int:
    """The most that any product expands at once."""
    return max(twin.WORKSPACE_BYTES, GPU_TILE_VALUES * dtype.itemsize if device.type == "cuda" else 0)


def _stacked(matmul: Matmul, x: Tensor, matrix: Matrix) -> tuple[Tensor, ...]:
    """As a decode step launches it: together with another matrix, which has fewer rows."""
    other = random_matrix(matrix.format, (SAMPLE_ROWS - 8, x.shape[1]), seed=1).to(x.device)
    products = [(matmul, one, x.new_zeros(len(x), one.shape[0])) for one in (other, matrix)]
    for launch in bound_products(x, products):
        launch()
    return tuple(out for _, _, out in products)


class _Native:
    def __call__(self, x: Tensor, matrix: Matrix) -> Tensor:
        weight = matrix.tensors["weight"]
        if weight.dtype == x.dtype:
            return F.linear(x, weight)
        return twin.matmul(x, matrix) if len(x) > 16 else F.linear(x.to(weight.dtype), weight).to(x.dtype)

    def bind(self, x: Tensor, products: Sequence[tuple[Matrix, Tensor]]) -> Launch:
        """The BLAS takes one matrix at a time."""

        def multiply() -> None:
            for matrix, out in products:
                if (weight := matrix.tensors["weight"]).dtype == x.dtype:
                    torch.mm(x, weight.T, out=out)
                else:
                    out.copy_(self(x, matrix))

        return multiply


_NATIVE = _Native()
