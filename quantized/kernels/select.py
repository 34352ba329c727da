"""Which kernel multiplies which matrix."""

from importlib import import_module
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from quantized.dense import Dense
from quantized.int8 import Int8
from quantized.kernels import twin
from quantized.kernels.gpu import TILE_VALUES as GPU_TILE_VALUES
from quantized.kernels.verify import verified
from quantized.matrix import Matrix, Packable, packed

SAMPLE_ROWS = 48
SAMPLE_TOKENS = (1, 6, 33, 65)  # one in each range that some kernel treats differently


class Matmul(Protocol):
    def __call__(self, x: Tensor, matrix: Any) -> Tensor: ...


class Kernels:
    """The products for one device and activation dtype. With `exact`, no kernel rounds its activations."""

    def __init__(self, device: torch.device, dtype: torch.dtype, exact: bool) -> None:
        self.device, self.dtype, self.exact = device, dtype, exact
        self._checked: dict[tuple[str, int], Matmul] = {}
        self._failed: set[str] = set()

    def matmul_for(self, matrix: Matrix, careful: bool = False) -> Matmul:
        """Only the matrix's format and shape are used, so its bytes need not have arrived.

        A careful product keeps 15 bits or more of float32 activations, where others may keep 8.
        """
        if isinstance(matrix, Dense) and matrix.weight.dtype == self.dtype:
            return _native
        name = self._fast_kernel(matrix, careful or self.exact)
        if name is None or _module(name) in self._failed:
            return twin.matmul
        key = name, matrix.shape[1]  # Triton compiles for each width
        if key not in self._checked:
            self._checked[key] = verified(name, lambda: _import(name), twin.matmul, self._samples(matrix))
            if self._checked[key] is twin.matmul:
                self._failed.add(_module(name))  # one warning is enough
        return self._checked[key]

    def _fast_kernel(self, matrix: Matrix, careful: bool) -> str | None:
        if self.device.type == "cuda":
            return None if isinstance(matrix, Dense) else f"gpu.{type(matrix).__name__.lower()}.matmul"
        if isinstance(matrix, Int8):
            return "cpu.int8.matmul"
        function = "careful_matmul" if careful else "matmul"
        if isinstance(matrix, Dense):
            return f"cpu.dense.{function}" if matrix.weight.dtype == torch.bfloat16 else None
        return None if self.exact else f"cpu.nvfp4.{function}"

    def _samples(self, like: Matrix) -> list[tuple[Tensor, Matrix]]:
        columns = like.shape[1]
        random = torch.randn(max(SAMPLE_ROWS, *SAMPLE_TOKENS), columns, generator=torch.Generator().manual_seed(0))
        random = random.to(self.device)
        weight = random[-SAMPLE_ROWS:]
        matrix = packed(type(like), weight) if isinstance(like, Packable) else Dense(weight.bfloat16())
        return [(random[:tokens].to(self.dtype), matrix) for tokens in SAMPLE_TOKENS]


def workspace_bytes(device: torch.device, dtype: torch.dtype) -> int:
    """The most that any product expands at once."""
    return max(twin.WORKSPACE_BYTES, GPU_TILE_VALUES * dtype.itemsize if device.type == "cuda" else 0)


def _native(x: Tensor, matrix: Dense) -> Tensor:
    return F.linear(x, matrix.weight)


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _import(name: str) -> Matmul:
    """Numba and Triton are slow to import and may be absent, so each is imported when first needed."""
    kernel: Matmul = getattr(import_module(f"quantized.kernels.{_module(name)}"), name.rpartition(".")[2])
    return kernel
