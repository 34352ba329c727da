"""What every weight format offers, and how a large matrix is walked in bounded pieces."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
PACK_TILE_VALUES = 1 << 20
PACK_WORKSPACE_BYTES = 24 * PACK_TILE_VALUES  # a tile as read, in float32, scaled, and its masks


class Stored(NamedTuple):
    """One of the tensors that hold a matrix. A writer uses the first dtype; a reader accepts any of them."""

    dtypes: tuple[torch.dtype, ...]
    shape: tuple[int, ...]


class Matrix(Protocol):
    """A weight matrix as it is stored. Formats are dataclasses whose fields carry their checkpoint names."""

    @staticmethod
    def storage(rows: int, columns: int) -> dict[str, Stored]:
        """The tensors, by field name, that hold a matrix of this shape."""

    @property
    def shape(self) -> tuple[int, int]:
        """(rows, columns), that is (outputs, inputs)."""

    def expand(self, rows: slice) -> Tensor:
        """The values of these rows, in float32."""


@runtime_checkable
class Packable(Matrix, Protocol):
    def pack(self, read: Callable[[slice], Tensor]) -> None:
        """Overwrite this matrix with the nearest it can hold to the rows that `read` returns, a tile at a time."""


def packed(kind: type[Packable], weight: Tensor) -> Packable:
    storage = kind.storage(*weight.shape)
    matrix = kind(**{name: weight.new_empty(shape, dtype=dtypes[0]) for name, (dtypes, shape) in storage.items()})
    matrix.pack(lambda rows: weight[rows])
    return matrix


def row_tiles(rows: int, columns: int, tile_values: int) -> Iterator[slice]:
    """Cover a matrix with runs of whole rows that hold at most `tile_values` values (one row at least)."""
    height = max(1, tile_values // columns)
    if height > 16:
        height -= height % 16  # keeps each tile of the output aligned, as tensor cores require
    for start in range(0, rows, height):
        yield slice(start, min(start + height, rows))
