"""Deletes files from huggingface_hub's cache, with the blobs that only they use.

A user may have linked a file or a folder of their own into the cache. Only the link is then deleted.
"""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from huggingface_hub import DeleteCacheStrategy, constants

from glimmer_local.checkpoint.hub import cache
from glimmer_local.checkpoint.hub.blobs import PARTIAL_SUFFIX
from glimmer_local.errors import GlimmerError


@dataclass(frozen=True)
class Deletion:
    """What goes from one repository."""

    files: frozenset[Path]  # in snapshots. They are links to blobs, where the disk has links.
    blobs: frozenset[Path]
    folder: Path | None  # the repository's, if nothing else is left in it
    nbytes: int

    @classmethod
    def of(cls, repository: str, paths: Collection[Path]) -> "Deletion":
        """`paths` are files in the repository's snapshots."""
        blobs_folder = cache.blobs_folder(repository)
        kept = {path for snapshot in cache.files_by_snapshot(repository) for path in snapshot} - set(paths)
        blobs = set(blobs_folder.glob("*"))
        if kept:
            blobs &= set(map(_blob_of, paths)) - set(map(_blob_of, kept))
        files = _owned(paths)
        blobs_to_delete = _owned(blobs)
        nbytes = _total_bytes([*blobs_to_delete, *(path for path in files if not path.is_symlink())])
        return cls(files, blobs_to_delete, None if kept else blobs_folder.parent, nbytes)

    @classmethod
    def of_unfinished(cls, repository: str) -> "Deletion":
        """What an interrupted download has left."""
        partials = _owned(cache.blobs_folder(repository).glob(f"*{PARTIAL_SUFFIX}"))
        return cls(frozenset(), partials, None, _total_bytes(partials))

    def execute(self) -> None:
        """Links go before their blobs, so that an interruption leaves none broken."""
        folders = frozenset([self.folder] if self.folder else [])
        # Newer releases of the library share blobs between repositories, and free one only if they know the cache.
        newer: dict[str, Any] = {}
        if "cache_dir" in (field.name for field in fields(DeleteCacheStrategy)):
            newer["cache_dir"] = Path(constants.HF_HUB_CACHE)
        try:
            for path in self.files:
                path.unlink(missing_ok=True)
            DeleteCacheStrategy(self.nbytes, self.blobs, frozenset(), frozenset(), frozenset(), **newer).execute()
            if self.folder and self.folder.is_symlink():
                self.folder.unlink()
            else:
                DeleteCacheStrategy(0, frozenset(), frozenset(), folders, frozenset()).execute()
        except OSError as error:
            raise _failure(error.filename) from error
        for path in self.blobs | folders:  # The library only logs a refusal.
            if path.exists():
                raise _failure(path)


def _blob_of(path: Path) -> Path:
    """Only the first link is followed, since a blob may itself be a link."""
    return Path(os.path.normpath(path.parent / path.readlink())) if path.is_symlink() else path


def _owned(paths: Iterable[Path]) -> frozenset[Path]:
    """The files that are not reached through a link to a folder elsewhere."""
    root = Path(constants.HF_HUB_CACHE).resolve()
    return frozenset(path for path in paths if path.is_file() and path.parent.resolve().is_relative_to(root))


def _total_bytes(paths: Iterable[Path]) -> int:
    root = Path(constants.HF_HUB_CACHE).resolve()
    return sum(path.stat().st_size for path in paths if path.resolve().is_relative_to(root))


def _failure(path: object) -> GlimmerError:
    return GlimmerError(f"Cannot delete {path}. Check that you may write to its folder, and that nothing has it open.")
