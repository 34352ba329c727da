"""A checkpoint as the engine sees it: in transformers' names and settings, whichever kind of file it came from."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.checkpoint.tensors import Index
from glimmer_local.errors import CheckpointError
from offload.disk import File

Read = Callable[[int], bytes]  # a file's next bytes


@dataclass(frozen=True)
class Checkpoint:
    """What a plan does not need is read only when it is asked for."""

    path: Path
    index: Index
    config: ConfigReader
    images: Callable[[], ConfigReader]
    videos: Callable[[], ConfigReader]
    generation: Callable[[], ConfigReader]
    tokens: Callable[[], ConfigReader]  # tokenizer_config.json
    template: Callable[[], str]
    tokenizer: Callable[[], str]  # tokenizer.json
    tokenizer_path: Path
    why_no_vision: str | None = None


class Files(Protocol):
    """Weight files, which for a plan may still be on the hub."""

    def beside(self, path: Path) -> list[Path]: ...
    def open(self, path: Path) -> AbstractContextManager[tuple[File, Read]]: ...


class LocalFiles:
    def beside(self, path: Path) -> list[Path]:
        """In the hub's cache, a split model may lie in a folder below its tower."""
        above = path.parent.parent.glob("*") if path.parent.parent.parent.name == "snapshots" else ()
        return sorted([*path.parent.glob("*"), *above])

    @contextmanager
    def open(self, path: Path) -> Iterator[tuple[File, Read]]:
        try:
            with path.open("rb") as stream:
                if stream.peek(8).startswith(b"version "):
                    raise CheckpointError(
                        f"{path} is a Git LFS pointer, not weights. Run `git lfs pull` in its folder."
                    )
                yield File.at(path), stream.read
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}. Download the model's weights.") from error


def check_complete(path: Path, file: File, tensors: Index) -> None:
    end = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)
    if end > file.size:
        raise damaged(path, f"it has {file.size:,} of its {end:,} bytes")


def damaged(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {reason}. Delete it and download it again.")
