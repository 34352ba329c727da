"""KVarN: keys and values in a few bits, 128 tokens of one head at a time.

Vectors are first rotated by a Hadamard matrix, which spreads outlying channels. A tile of them is then a matrix X whose
rows each get a grid of their own: for keys a row is a channel, and for values a token. Either way attention multiplies
X from the left.

    X[i, j] = (code[i, j] * step[i] + offset[i]) * scale[j]
"""

from dataclasses import dataclass

import torch
from torch import Tensor

TILE = 128
HEAD_SIZES = (64, 128)
BALANCING_ROUNDS = 4
LOG_SCALES = (-0.3, 10.0)


def hadamard(size: int, device: torch.device | str) -> Tensor:
    """Sylvester's, normalized. It is its own inverse."""
    matrix = torch.ones(1, 1, device=device)
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix.mul_(size**-0.5)


@dataclass(frozen=True)
class Grid:
    """Where one matrix lies in a record: its codes, and then its steps, offsets and scales in float16.

    So that no code crosses a byte, 5 and 6 bits are a plane of the low 4 and a plane of the rest. A row of a plane is n
    bytes, of which byte i holds columns i, i + n, i + 2n... from its low bits up: one shift unpacks a run of columns.
    """

    start: int
    rows: int
    columns: int
    bits: int

    @property
    def planes(self) -> list[tuple[int, int, int]]:
        """Each one's start in the record, its width in bits, and the place of those bits in a code."""
        if self.bits in (2, 4, 8):
            return [(self.start, self.bits, 0)]
        return [(self.start, 4, 0), (self.start + self.rows * self.columns // 2, self.bits - 4, 4)]

    @property
    def vectors(self) -> int:
        return self.start + self.rows * self.columns * self.bits // 8

    @property
    def stop(self) -> int:
        return self.vectors + 2 * (2 * self.rows + self.columns)

    def pack(self, x: Tensor, records: Tensor) -> None:
        """Write float32 x [..., rows, columns] into records [..., bytes]."""
        scale = _balancing_scale(x)
        x, top = x / scale, 2**self.bits - 1
        offset = x.amin(-1, keepdim=True)
        step = ((x.amax(-1, keepdim=True) - offset) / top).clamp_(min=1e-10)
        codes = x.sub_(offset).div_(step).round_().clamp_(0, top).to(torch.uint8)
        for start, width, place in self.planes:
            fields = (codes >> place & 2**width - 1).unflatten(-1, (8 // width, -1)) << _shifts(width, x.device)
            plane = fields.sum(-2, dtype=torch.uint8).flatten(-2)
            records[..., start : start + plane.shape[-1]] = plane
        vectors = torch.cat([step.flatten(-2), offset.flatten(-2), scale.flatten(-2)], -1)
        records[..., self.vectors : self.stop] = vectors.clamp_(-65504, 65504).half().view(torch.uint8)

    def expand(self, records: Tensor) -> Tensor:
        """records [..., bytes] -> float32 [..., rows, columns]."""
        parts = []
        for start, width, place in self.planes:
            plane = records[..., start : start + self.rows * self.columns * width // 8].unflatten(
                -1, (self.rows, 1, -1)
            )
            parts.append((plane >> _shifts(width, records.device)).bitwise_and_(2**width - 1).flatten(-2) << place)
        vectors = records[..., self.vectors : self.stop].view(torch.float16).float()
        step, offset, scale = vectors.split([self.rows, self.rows, self.columns], -1)
        codes: Tensor = sum(parts[1:], parts[0]).float()
        return codes.mul_(step[..., None]).add_(offset[..., None]).mul_(scale[..., None, :])


@dataclass(frozen=True)
class Codec:
    key_bits: int
    value_bits: int
    size: int  # of a head

    @property
    def keys(self) -> Grid:
        return Grid(0, self.size, TILE, self.key_bits)

    @property
    def values(self) -> Grid:
        return Grid(self.keys.stop, TILE, self.size, self.value_bits)

    @property
    def record_bytes(self) -> int:
        return self.values.stop

    def seal(self, k: Tensor, v: Tensor, records: Tensor) -> None:
        """Write rotated float32 k and v [heads, tiles * 128, size] into records [heads, tiles, bytes]."""
        self.keys.pack(k.unflatten(1, (-1, TILE)).mT, records)
        self.values.pack(v.unflatten(1, (-1, TILE)), records)

    def expand(self, records: Tensor, tokens: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """These tokens' rotated keys and values, [heads, tokens, size]."""
        tiles = records[:, tokens.start // TILE : -(-tokens.stop // TILE)]
        wanted = slice(tokens.start % TILE, tokens.start % TILE + tokens.stop - tokens.start)
        k = self.keys.expand(tiles).mT.to(dtype, memory_format=torch.contiguous_format, copy=True)
        return k.flatten(1, 2)[:, wanted], self.values.expand(tiles).to(dtype).flatten(1, 2)[:, wanted]


def _shifts(width: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.uint8, device=device)[:, None]


def _balancing_scale(x: Tensor) -> Tensor:
    """Scale columns and rows in turn towards equal variance, and keep the most even state: [..., 1, columns].

    Only the columns' scales are kept. A row's would cancel, since its grid spans whatever range it has.
    """

    def spread(logs: Tensor, axis: int) -> Tensor:
        return (x * (-logs).exp_()).std(axis, keepdim=True)

    def unevenness(deviations: Tensor) -> Tensor:
        return deviations.amax((-2, -1), True) / deviations.amin((-2, -1), True).clamp(min=1e-8)

    def moved(logs: Tensor, deviations: Tensor) -> Tensor:
        return (logs + deviations.clamp(1e-3, 1e3).log_()).clamp_(*LOG_SCALES)

    row_logs, column_logs = torch.zeros_like(x[..., :1]), torch.zeros_like(x[..., :1, :])
    columns = spread(row_logs, -2)
    best, lowest = column_logs, unevenness(columns) + unevenness(spread(column_logs, -1))
    for _ in range(BALANCING_ROUNDS):
        column_logs = moved(column_logs, columns)
        rows = spread(column_logs, -1)  # a line's own scale divides out of its deviation, and so can be applied after
        row_logs = moved(row_logs, rows / row_logs.exp())
        columns = spread(row_logs, -2) / column_logs.exp()
        score = unevenness(columns) + unevenness(rows / row_logs.exp())
        best, lowest = torch.where(score <= lowest, column_logs, best), torch.minimum(score, lowest)
    return best.exp()
