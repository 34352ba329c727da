"""The tensor-core kernel as a candidate: what it takes, its arguments and its grids."""

import ctypes
from functools import cached_property

import torch
from torch import Tensor

from quantized.formats.decoding import PERIOD
from quantized.kernels.fused import Launch
from quantized.kernels.gpu.mma.decoder import MOST_TENSORS, readable
from quantized.kernels.gpu.mma.driver import Card, Function, KernelLaunch, load_functions
from quantized.kernels.gpu.mma.source import source
from quantized.kernels.gpu.mma.tiling import Tiling, tilings
from quantized.kernels.products import (
    CAPTURED_TOKENS,
    MOST_STACKED,
    TOKEN_CLASSES,
    Candidate,
    Operands,
    Scratch,
    Stack,
    Workspace,
    token_class,
)

AMPERE = 80  # the first architecture with bfloat16
ALIGNMENT = 16  # of the widest load
ARRANGE_THREADS = 128
NO_BLOCK = 2**31 - 1


class Part(ctypes.Structure):
    _fields_ = (
        ("tensors", ctypes.c_void_p * MOST_TENSORS),
        ("row_scale", ctypes.c_void_p),
        ("out", ctypes.c_void_p),
        ("rows", ctypes.c_int),
        ("first_block", ctypes.c_int),
    )


class Arguments(ctypes.Structure):
    """As in product.cu."""

    _fields_ = (
        ("x", ctypes.c_void_p),
        ("arranged", ctypes.c_void_p),
        ("tokens", ctypes.c_int),
        ("periods", ctypes.c_int),
        ("parts", Part * MOST_STACKED),
    )


def tensor_core_candidates(operands: Operands, card: Card, scratch: Scratch) -> list[Candidate]:
    format = operands.format
    if card.architecture < AMPERE or operands.dtype != torch.bfloat16:
        return []
    if operands.columns % PERIOD or not format.decodes(operands.columns) or not readable(format):
        return []
    classes = [tokens for tokens in TOKEN_CLASSES if tokens <= CAPTURED_TOKENS]
    return [TensorCores(operands, one, tokens, card, scratch) for tokens in classes for one in tilings(format, tokens)]


class TensorCores(Candidate):
    """One tiling, for one class of token counts."""

    origin = "CUDA product"

    def __init__(self, operands: Operands, tiling: Tiling, tokens: int, card: Card, scratch: Scratch) -> None:
        self.name = f"CUDA {tiling}"
        self._operands = operands
        self._tiling = tiling
        self._tokens = tokens
        self._card = card
        self._scratch = scratch
        self._names = list(operands.format.period_bytes())

    @cached_property
    def _functions(self) -> list[Function]:
        return load_functions(self._card, source(self._operands.format, self._tiling), ("arrange", "product"))

    def supports(self, tokens: int) -> bool:
        return token_class(tokens) == self._tokens

    def workspace(self, rows: int) -> Workspace:
        return Workspace(scratch_bytes=self._arranged_bytes(self._tokens))

    def bind(self, x: Tensor, stack: Stack) -> Launch:
        arrange, product = self._functions
        tiling = self._tiling
        tokens, columns = x.shape
        if x.dtype != torch.bfloat16 or columns != self._operands.columns:
            raise ValueError(f"the kernel is for {self._operands.columns} columns of bfloat16")
        arguments = Arguments(x=_address(x), tokens=tokens, periods=columns // PERIOD)
        tensors = [x]
        row_blocks = self._fill_parts(arguments, stack, tensors)
        token_blocks = -(-tokens // tiling.block_tokens)
        multiply = KernelLaunch(product, row_blocks * token_blocks, tiling.threads, arguments, tensors)
        if not tiling.arranged:
            return multiply
        arranged = self._scratch.reserve(self._arranged_bytes(tokens), x.device)
        arguments.arranged = _address(arranged)
        tensors.append(arranged)
        blocks = token_blocks * tiling.token_tiles * arguments.periods
        lay_out = KernelLaunch(arrange, blocks, ARRANGE_THREADS, arguments, tensors)

        def launch() -> None:
            lay_out()
            multiply()

        return launch

    def _fill_parts(self, arguments: Arguments, stack: Stack, tensors: list[Tensor]) -> int:
        """Adds what they point at to `tensors`, and returns the number of row blocks."""
        parts = arguments.parts
        row_scale = self._operands.format.row_scale
        blocks = 0
        for number, (matrix, out) in enumerate(stack):
            rows = matrix.shape[0]
            if out.shape != (arguments.tokens, rows) or out.dtype != torch.bfloat16 or not out.is_contiguous():
                raise ValueError(f"an output must be contiguous bfloat16 of {arguments.tokens} by {rows}")
            stored = [matrix.tensors[name] for name in self._names]
            part = parts[number]
            part.tensors = tuple(map(_address, stored))
            part.row_scale = matrix.tensors[row_scale].data_ptr() if row_scale else None
            part.out = out.data_ptr()
            part.rows = rows
            part.first_block = blocks
            tensors += [*stored, out]
            blocks += -(-rows // self._tiling.block_rows)
        for number in range(len(stack), MOST_STACKED):
            parts[number].first_block = NO_BLOCK
        return blocks

    def _arranged_bytes(self, tokens: int) -> int:
        if not self._tiling.arranged:
            return 0
        padded = -(-tokens // self._tiling.block_tokens) * self._tiling.block_tokens
        return padded * self._operands.columns * torch.bfloat16.itemsize


def _address(tensor: Tensor) -> int:
    """A misaligned load would leave the whole process without its GPU."""
    address = tensor.data_ptr()
    if address % ALIGNMENT or not tensor.is_contiguous():
        raise ValueError(f"the kernel reads only contiguous tensors that are aligned to {ALIGNMENT} bytes")
    return address
