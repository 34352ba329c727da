"""How a product is divided among blocks, warps and threads, and which divisions are worth timing."""

from dataclasses import dataclass, replace
from functools import cache

from quantized.formats.decoding import E2M1, PERIOD, describe
from quantized.formats.matrix import Format
from quantized.kernels.gpu.mma.decoder import decoder

TILE_ROWS = 16  # of one MMA
TILE_TOKENS = 8
# For sums, decoded weights and loaded bytes, of a thread's 255. The rest hold addresses and activations.
DATA_REGISTERS = 176
EARLY_REGISTERS = 40  # with 64 tokens, the compiler loads about so many more activations ahead of their use
GRID_REGISTERS = 8  # for a row's look-ups in a grid, with their addresses, while they are under way
LIGHT_DATA_REGISTERS = 40  # of 64, which lets a multiprocessor hold LIGHT_THREADS
LIGHT_LOADS = 2
LIGHT_THREADS = 1024


@dataclass(frozen=True)
class Tiling:
    groups: int  # of 16 columns, that a thread takes from a period: 1, 2 or 4
    row_tiles: int  # for each warp
    row_warps: int
    column_warps: int  # a multiple of the 4 / groups that share a period
    token_tiles: int
    arranged: bool = True  # whether a first launch lays the activations out for coalesced loads

    @property
    def block_rows(self) -> int:
        return TILE_ROWS * self.row_tiles * self.row_warps

    @property
    def block_tokens(self) -> int:
        return TILE_TOKENS * self.token_tiles

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.column_warps

    def __str__(self) -> str:
        """A block's rows x tokens, its row warps x column warps, and a thread's columns."""
        shape = f"{self.block_rows}x{self.block_tokens} w{self.row_warps}x{self.column_warps} c{16 * self.groups}"
        return f"{shape} arranged" if self.arranged else shape


def registers(format: Format, tiling: Tiling, prefetch: bool) -> int:
    thread_rows = 2 * tiling.row_tiles
    sums = 4 * tiling.row_tiles * tiling.token_tiles
    decoded = 8 * thread_rows
    loaded = decoder(format, tiling.groups).raw_words * thread_rows
    early = EARLY_REGISTERS if tiling.block_tokens >= 64 else 0
    grid = GRID_REGISTERS * thread_rows if describe(format.decode).grid else 0
    return sums + decoded + early + grid + (2 * loaded if prefetch else loaded)


def prefetches(format: Format, tiling: Tiling) -> bool:
    """Whether there is room to load the next period while this one is multiplied."""
    return registers(format, tiling, prefetch=True) <= DATA_REGISTERS


def resident_blocks(format: Format, tiling: Tiling) -> int:
    """How many blocks the compiler must leave room for on a multiprocessor. A light kernel lives on their number."""
    levels = describe(format.decode).levels
    holds_table = isinstance(levels, tuple) and levels != E2M1
    light = registers(format, tiling, prefetch=True) <= LIGHT_DATA_REGISTERS and not holds_table
    few_addresses = decoder(format, tiling.groups).loads <= LIGHT_LOADS
    return LIGHT_THREADS // tiling.threads if light and few_addresses else 1


@cache
def tilings(format: Format, tokens: int) -> list[Tiling]:
    """For a class of up to so many tokens. The first is the default.

    NVFP4's defaults for 1 and 16 tokens are those that were fastest on an H100. The others are reasoned from them:
    with more tokens a block takes more rows, so that the activations are read fewer times.
    """
    usual, other = _groups(format)
    if tokens == 1:
        first = Tiling(usual, 1, 1, _column_warps(usual), 1, arranged=False)
        found = [
            first,
            replace(first, row_tiles=2),
            replace(first, column_warps=8 if first.column_warps == 4 else 4),
            replace(first, groups=other, column_warps=_column_warps(other)),
        ]
    elif tokens <= 16:
        # Unarranged, slots of four groups would touch a cache line with every lane.
        first = Tiling(usual, 2, 1, _column_warps(usual), 2, arranged=usual == 4)
        found = [
            first,
            replace(first, arranged=True),
            Tiling(usual, 2, 2, 4, 2),
            Tiling(min(usual, 2), 4, 1, 4, 2),
            Tiling(other, 2, 1, _column_warps(other), 2),
        ]
    elif tokens <= 32:
        found = [Tiling(usual, 2, 1, _column_warps(usual), 4), Tiling(usual, 2, 2, 4, 4), Tiling(2, 4, 1, 4, 4)]
    else:
        found = [Tiling(2, 2, 2, 4, 8), Tiling(2, 2, 4, 2, 8), Tiling(2, 4, 2, 2, 4)]
        if tokens > 128:
            found.insert(0, found.pop(1))
        if registers(format, found[0], prefetch=False) > DATA_REGISTERS:
            found = [Tiling(1, 2, 2, 4, 8), Tiling(2, 1, 4, 2, 8)]
    return [one for one in dict.fromkeys(found) if registers(format, one, prefetch=False) <= DATA_REGISTERS]


def _groups(format: Format) -> tuple[int, int]:
    """A thread's usual share of a period, which is 16 bytes of codes, and another to try."""
    if max(format.period_bytes().values()) >= PERIOD:  # a byte or more for each weight
        return 1, 2
    outline = describe(format.decode)
    if len(outline.read) == 1 and not format.row_scale:  # scales lie among the codes, and are costly to unpack
        return 4, 2
    return 2, 4


def _column_warps(groups: int) -> int:
    return 4 if groups == 4 else 8
