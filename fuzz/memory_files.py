"""Weight files of which only the header exists, so that an input need not hold any tensor's bytes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

from torch import Tensor

from glimmer_local.checkpoint.source import LocalFiles, Read
from offload.disk import File

FILE_BYTES = 16 << 20


class _ZeroFile(File):
    def read(self, pieces: Iterable[tuple[int, Tensor]]) -> None:
        for _, into in pieces:
            into.zero_()


class MemoryFiles(LocalFiles):
    def __init__(self, headers: Mapping[Path, bytes]) -> None:
        self._headers = headers

    def beside(self, path: Path) -> list[Path]:
        return list(self._headers)

    @contextmanager
    def open(self, path: Path) -> Iterator[tuple[File, Read]]:
        yield _ZeroFile(path, FILE_BYTES, modified_ns=0), BytesIO(self._headers[path]).read
