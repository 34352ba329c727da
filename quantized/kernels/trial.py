"""Random weights of one launch's shape, on which a kernel is checked and timed."""

import torch
from torch import Tensor

from quantized.formats.matrix import Format, Matrix, random_matrix
from quantized.kernels import reference
from quantized.kernels.gpu import timer
from quantized.kernels.gpu.mma.driver import Card
from quantized.kernels.products import Candidate, LaunchShape
from quantized.kernels.verify import TOLERANCE, relative_error

PATTERN_ROWS = 61  # that are drawn on the host and repeated on the card. A prime, so no tile repeats its neighbour.
CHECKED_ROWS = 16  # at each end of each matrix
CACHE_MULTIPLE = 3  # the copies of the weights take so many times the L2 cache, which thus never has the next one
MOST_COPIES = 256  # or the driver's queue would fill
LEAST_LAUNCHES = 8
ALIGNMENT = 256  # as in a bank


def copies_for(shape: LaunchShape, card: Card, room_bytes: int) -> int:
    """Zero if even one does not fit."""
    columns = shape.operands.columns
    activation_bytes = shape.tokens * (columns + sum(shape.rows)) * shape.operands.dtype.itemsize
    checking_bytes = CHECKED_ROWS * columns * reference.WORKSPACE_BYTES // reference.TILE_VALUES
    padding_bytes = ALIGNMENT * len(shape.rows) * len(shape.operands.format.period_bytes())
    fitting = max(0, room_bytes - activation_bytes - checking_bytes) // (shape.weight_bytes + padding_bytes)
    wanted = -(-CACHE_MULTIPLE * card.l2_bytes // shape.weight_bytes)
    return min(wanted, fitting, MOST_COPIES)


class Trial:
    def __init__(self, shape: LaunchShape, copies: int, device: torch.device) -> None:
        operands = shape.operands
        generator = torch.Generator(device).manual_seed(0)
        self._x = torch.randn(shape.tokens, operands.columns, dtype=operands.dtype, device=device, generator=generator)
        outs = [self._x.new_empty(shape.tokens, rows) for rows in shape.rows]
        matrices = [
            _random_copies(operands.format, (rows, operands.columns), copies, seed, device)
            for seed, rows in enumerate(shape.rows)
        ]
        self._stacks = [list(zip(copy, outs, strict=True)) for copy in zip(*matrices, strict=True)]

    def is_right(self, kernel: Candidate) -> bool:
        """It must write every output, and match the reference on the first and last rows of each matrix."""
        stack = self._stacks[0]
        for _, out in stack:
            out.fill_(torch.nan)
        kernel.bind(self._x, stack)()
        return all(self._matches(matrix, out) for matrix, out in stack)

    def seconds(self, kernel: Candidate) -> float | None:
        launches = [kernel.bind(self._x, stack) for stack in self._stacks]
        rounds = -(-LEAST_LAUNCHES // len(launches))
        return timer.seconds_each(launches * rounds, self._x.device)

    def _matches(self, matrix: Matrix, out: Tensor) -> bool:
        for rows in (slice(0, CHECKED_ROWS), slice(-CHECKED_ROWS, None)):
            expected = self._x @ matrix.expand(rows).to(self._x.dtype).T
            if not relative_error(out[:, rows], expected) <= TOLERANCE:
                return False
        return bool(out.amax().isfinite())  # a NaN is the largest


def _random_copies(
    format: Format, shape: tuple[int, int], copies: int, seed: int, device: torch.device
) -> list[Matrix]:
    pattern = random_matrix(format, (PATTERN_ROWS, shape[1]), seed)
    tensors: list[dict[str, Tensor]] = [{} for _ in range(copies)]
    for name, stored in format.storage(*shape).items():
        padded = -(-stored.nbytes // ALIGNMENT) * ALIGNMENT
        buffers = torch.empty(copies, padded, dtype=torch.uint8, device=device)
        _repeat(pattern.tensors[name].view(-1).view(torch.uint8).to(device), buffers)
        for own, buffer in zip(tensors, buffers, strict=True):
            own[name] = buffer[: stored.nbytes].view(stored.dtype).view(stored.shape)
    return [Matrix(format, shape, own) for own in tensors]


def _repeat(pattern: Tensor, buffers: Tensor) -> None:
    """Fill each row of `buffers` with the pattern, over and over."""
    whole, rest = divmod(buffers.shape[1], len(pattern))
    buffers[:, : whole * len(pattern)].unflatten(1, (whole, len(pattern))).copy_(pattern)
    buffers[:, whole * len(pattern) :].copy_(pattern[:rest])
