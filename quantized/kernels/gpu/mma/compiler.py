"""Builds kernels with NVRTC, which needs no GPU and no host compiler, and keeps the binaries on disk."""

from pathlib import Path
from typing import Any

from quantized.kernels.cache_files import file_name, read_cached, write_cached
from quantized.kernels.gpu.mma.source import Source


def bindings() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


def checked(result: tuple[Any, ...]) -> Any:
    """cuda-bindings returns a status, and then the results."""
    status, *values = result
    if int(status):
        raise RuntimeError(status.name)
    return values[0] if len(values) == 1 else tuple(values)


def cached_binary(source: Source, architecture: int, folder: Path | None) -> bytes:
    if folder is None:
        return build(source, architecture)
    version = checked(bindings().nvrtcVersion())
    path = folder / file_name((source, _options(architecture), version), ".cubin")
    binary = read_cached(path)
    if binary is None:
        binary = build(source, architecture)
        write_cached(path, binary)
    return binary


def build(source: Source, architecture: int) -> bytes:
    """Machine code and not PTX, so a driver that is older than NVRTC can load it."""
    nvrtc = bindings()
    names = [name.encode() for name, _ in source.headers]
    texts = [text.encode() for _, text in source.headers]
    program = checked(nvrtc.nvrtcCreateProgram(source.main.encode(), b"product.cu", len(names), texts, names))
    try:
        options = _options(architecture)
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if int(status):
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"{status.name}: {log.decode(errors='replace').rstrip(chr(0))}")
        binary = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, binary))
        return bytes(binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _options(architecture: int) -> list[bytes]:
    return [f"--gpu-architecture=sm_{architecture}".encode(), b"--std=c++17"]
