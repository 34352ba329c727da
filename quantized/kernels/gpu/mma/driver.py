"""Loads and launches kernels through the CUDA driver, in the context and on the stream that torch uses."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, cuda

from quantized.kernels.gpu.mma.compiler import cached_binary, checked
from quantized.kernels.gpu.mma.source import Source


def bindings() -> Any:
    from cuda.bindings import driver

    return driver


@dataclass(frozen=True)
class Card:
    device: torch.device
    name: str
    architecture: int  # 86 for sm_86
    l2_bytes: int
    folder: Path | None  # for binaries


def find_card(device: torch.device, folder: Path | None) -> Card | None:
    """None unless it is an NVIDIA card."""
    if device.type != "cuda" or torch.version.hip:
        return None
    indexed = torch.device("cuda", cuda.current_device() if device.index is None else device.index)
    found = cuda.get_device_properties(indexed)
    return Card(indexed, found.name, 10 * found.major + found.minor, found.L2_cache_size, folder)


class Context:
    """A card's primary context, which is torch's. Within `with`, it is current on any thread."""

    def __init__(self, api: Any, device: torch.device) -> None:
        self.api = api
        self.device = device
        checked(api.cuInit(0))
        self._handle = checked(api.cuDevicePrimaryCtxRetain(checked(api.cuDeviceGet(device.index))))
        self._modules: dict[bytes, Any] = {}  # never unloaded, since a graph may hold their kernels

    def __enter__(self) -> None:
        checked(self.api.cuCtxPushCurrent(self._handle))

    def __exit__(self, *_: object) -> None:
        checked(self.api.cuCtxPopCurrent())

    def function(self, binary: bytes, name: str) -> "Function":
        with self:
            if binary not in self._modules:
                self._modules[binary] = checked(self.api.cuModuleLoadData(binary))
            return Function(self, checked(self.api.cuModuleGetFunction(self._modules[binary], name.encode())))


@dataclass(frozen=True)
class Function:
    context: Context
    handle: Any


_context = cache(Context)


def load_functions(card: Card, source: Source, names: Sequence[str]) -> list[Function]:
    binary = cached_binary(source, card.architecture, card.folder)
    context = _context(bindings(), card.device)
    return [context.function(binary, name) for name in names]


class KernelLaunch:
    """It loads, allocates and waits for nothing, so a graph can capture it. It keeps its tensors alive."""

    def __init__(
        self, function: Function, blocks: int, threads: int, argument: ctypes.Structure, tensors: Sequence[Tensor]
    ) -> None:
        self.argument = argument
        self.tensors = tensors
        self._function = function
        self._dimensions = blocks, 1, 1, threads, 1, 1
        self._pointer = ctypes.c_void_p(ctypes.addressof(argument))  # an array of one, as the driver wants arguments

    def __call__(self) -> None:
        context = self._function.context
        stream = cuda.current_stream(context.device).cuda_stream
        arguments = ctypes.addressof(self._pointer)
        with context:  # the zeros are for no dynamic shared memory, and no extra options
            checked(context.api.cuLaunchKernel(self._function.handle, *self._dimensions, 0, stream, arguments, 0))
