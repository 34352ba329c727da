"""Conversations that another request has pushed out of the cache wait in temporary files, where they cost no memory.

An agent asks for a title or a summary between two turns. Without this, each of those would cost it the whole history.
"""

import tempfile
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

import torch
from torch import Tensor

from glimmer_local.errors import GlimmerWarning
from glimmer_local.files import cache_folder

PLACES = 3
PIECE_BYTES = 8 << 20  # that pass through the host at once, on their way to or from a GPU


@dataclass(eq=False)
class StoredPrefix:
    tokens: list[int]
    states: list[tuple[int, int]]  # the position and reach of each copy of the rings
    file: IO[bytes]
    worth: float  # its tokens, halved each time that another is shelved

    def read(self, tensors: Sequence[Tensor]) -> None:
        """Fill tensors like the first of those that were written."""
        self.file.seek(0)
        for piece in _pieces(tensors):
            host = torch.empty_like(piece, device="cpu") if piece.is_cuda else piece
            if self.file.readinto(host.numpy().data) != host.nbytes:  # type: ignore[attr-defined]
                raise OSError("a temporary file ends too soon")
            piece.copy_(host)


class PrefixStore:
    def __init__(self) -> None:
        self.entries: list[StoredPrefix] = []

    def put(self, tokens: list[int], states: list[tuple[int, int]], tensors: Sequence[Tensor]) -> None:
        """A failure costs only time later, so the request goes on."""
        if len(self.entries) == PLACES:
            self.entries.remove(min(self.entries, key=lambda entry: entry.worth))
        try:
            cache_folder().mkdir(parents=True, exist_ok=True)
            # Not in the system's folder for temporary files, which may well be RAM.
            new = StoredPrefix(tokens, states, tempfile.TemporaryFile(dir=cache_folder()), len(tokens))  # noqa: SIM115
            weakref.finalize(new, _discard, new.file)
            for piece in _pieces(tensors):
                new.file.write(piece.cpu().numpy().data)
            new.file.flush()
        except OSError as error:
            message = f"Cannot set a conversation aside in {cache_folder()}: {error.strerror}. It will be read again."
            warnings.warn(message, GlimmerWarning, stacklevel=2)
            return
        for entry in self.entries:
            entry.worth /= 2
        self.entries.append(new)


def _pieces(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        if tensor.numel():
            yield from tensor.view(-1).view(torch.uint8).split(PIECE_BYTES)


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # what could not be written then is not wanted now
        file.close()
