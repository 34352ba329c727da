"""The files that NVRTC builds a kernel from."""

import hashlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from quantized.formats.matrix import Format
from quantized.kernels.gpu.mma.decoder import decoder
from quantized.kernels.gpu.mma.tiling import Tiling, prefetches, resident_blocks

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Source:
    main: str
    headers: tuple[tuple[str, str], ...]  # each one's name and text


@cache
def source(format: Format, tiling: Tiling) -> Source:
    """It serves every shape, so a model needs few builds."""
    generated = [
        f"constexpr int GROUPS = {tiling.groups};",
        f"constexpr int ROW_TILES = {tiling.row_tiles};",
        f"constexpr int ROW_WARPS = {tiling.row_warps};",
        f"constexpr int COLUMN_WARPS = {tiling.column_warps};",
        f"constexpr int TOKEN_TILES = {tiling.token_tiles};",
        f"constexpr int RESIDENT_BLOCKS = {resident_blocks(format, tiling)};",
        f"constexpr bool ARRANGED = {int(tiling.arranged)};",
        f"constexpr bool PREFETCH = {int(prefetches(format, tiling))};",
        decoder(format, tiling.groups).code,
    ]
    headers = ("primitives.cuh", _text("primitives.cuh")), ("generated.cuh", "\n".join(generated) + "\n")
    return Source(_text("product.cu"), headers)


@cache
def revision() -> str:
    """It changes with the kernel, with what generates it and with its tilings."""
    names = ("product.cu", "primitives.cuh", "reader.py", "levels.py", "decoder.py", "tiling.py", "source.py")
    return hashlib.sha256("".join(map(_text, names)).encode()).hexdigest()


def _text(name: str) -> str:
    return (FOLDER / name).read_text(encoding="utf-8")
