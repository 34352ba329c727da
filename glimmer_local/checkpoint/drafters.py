"""Finds a drafter's checkpoint, which has a config and tensors but no tokenizer of its own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.checkpoint.files import shard_names
from glimmer_local.checkpoint.folder import open_folder
from glimmer_local.checkpoint.gguf import file_names
from glimmer_local.checkpoint.gguf.model import open_drafter
from glimmer_local.checkpoint.locate import ALIASES, path_or_repository
from glimmer_local.checkpoint.source import Files, LocalFiles
from glimmer_local.checkpoint.tensors import Index
from glimmer_local.errors import CheckpointError
from glimmer_local.events import Progress

PUBLISHERS = {
    ALIASES["glimmer"]: "meta-models/Muse-Glimmer-30B-assistant",
    ALIASES["glimmer-gguf"]: ALIASES["glimmer-gguf"],  # its dflash file
}


@dataclass(frozen=True)
class DrafterCheckpoint:
    name: str
    config: ConfigReader
    index: Index
    # Set while only its headers have been read, and its weights are still on the hub.
    fetch: Callable[[Callable[[Progress], None], Callable[[str, int], bool]], "DrafterCheckpoint"] | None = None


def drafter_name(model: str, draft: str) -> str | None:
    if draft == "auto":
        return PUBLISHERS.get(ALIASES.get(model, model))
    return None if draft in ("none", "ngram") else draft


def open_drafter_headers(name: str) -> DrafterCheckpoint:
    in_folder = file_names.drafters(Path(name).expanduser().glob("*"), "")
    found = in_folder[0] if in_folder else path_or_repository(name)
    if isinstance(found, Path):
        return _opened(name, found, LocalFiles())
    from glimmer_local.checkpoint.hub import client

    repository, _, quant = found.partition(":")
    folder = client.cached_snapshot(repository)
    cached = [path for paths in client.cached_files(repository) for path in paths]
    if quant and (files_here := file_names.drafters(cached, quant)):
        return _opened(name, files_here[0], LocalFiles())
    if folder and not quant and {folder / file for file in ("config.json", *shard_names(folder))} <= set(cached):
        return _opened(name, folder, LocalFiles())
    if quant:
        files = client.RemoteFiles.of(repository)
        if not (weights := file_names.drafters(files.paths, quant)[:1]):
            raise CheckpointError(f"{repository} has no dflash file of {quant}.")
        path = weights[0]
    else:
        path, files = client.remote(repository, leave_out="tokenizer.json")
        weights = [path / shard for shard in shard_names(path)]

    def fetch(on_progress: Callable[[Progress], None], confirm: Callable[[str, int], bool]) -> DrafterCheckpoint:
        client.download(files, weights, on_progress, confirm)
        if not quant or client.cached_snapshot(repository) is None:
            client.remember_snapshot(files)
        return _opened(name, path, LocalFiles())

    return replace(_opened(name, path, files), fetch=fetch)


def _opened(name: str, path: Path, files: Files) -> DrafterCheckpoint:
    if path.is_dir():
        checkpoint = open_folder(path, files)
        return DrafterCheckpoint(name, checkpoint.config, checkpoint.index)
    return DrafterCheckpoint(name, *open_drafter(path, files))
