"""Banks that were computed, not read, and so need a file of their own before they can live on disk."""

from pathlib import Path

from torch import Tensor

from offload.atomic import written_whole
from offload.disk import DiskBank, Extent, File

PIECE_BYTES = 16 << 20


def saved_bank(path: Path, nbytes: int) -> DiskBank | None:
    if not path.is_file() or (file := File.at(path)).size != nbytes:
        return None
    return DiskBank(nbytes, [Extent(file, 0, 0, nbytes)])


def save_bank(path: Path, buffer: Tensor) -> DiskBank:
    """Write a bank from any device."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Another process may save the same bank meanwhile, and would notice its file being replaced.
    with written_whole(path, unless=lambda: saved_bank(path, len(buffer)) is not None) as file:
        for piece in buffer.split(PIECE_BYTES):
            file.write(piece.cpu().numpy().data)
    return DiskBank(len(buffer), [Extent(File.at(path), 0, 0, len(buffer))])
