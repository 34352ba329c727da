"""Banks that were computed, not read, and so need a file of their own before they can live on disk."""

import os
import tempfile
from pathlib import Path

from torch import Tensor

from offload.disk import DiskBank, Extent, File

PIECE_BYTES = 16 << 20


def saved_bank(path: Path, nbytes: int) -> DiskBank | None:
    if not path.is_file() or (file := File.at(path)).size != nbytes:
        return None
    return DiskBank(nbytes, [Extent(file, 0, 0, nbytes)])


def save_bank(path: Path, buffer: Tensor) -> DiskBank:
    """Write a bank from any device. The file appears whole or not at all, even if the power fails."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            for piece in buffer.split(PIECE_BYTES):
                file.write(piece.cpu().numpy().data)
            file.flush()
            os.fsync(file.fileno())
        # Another process may have saved the same bank meanwhile, and would notice its file being replaced.
        if not saved_bank(path, len(buffer)):
            Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)
    return DiskBank(len(buffer), [Extent(File.at(path), 0, 0, len(buffer))])
