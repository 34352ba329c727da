"""Finds a drafter's checkpoint, which has a config and tensors but no tokenizer of its own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.checkpoint.files import shard_paths
from glimmer_local.checkpoint.folder import open_folder
from glimmer_local.checkpoint.gguf import file_names
from glimmer_local.checkpoint.gguf.model import open_drafter
from glimmer_local.checkpoint.locate import resolve_model
from glimmer_local.checkpoint.source import Files, LocalFiles
from glimmer_local.checkpoint.tensors import Index
from glimmer_local.errors import CheckpointError
from glimmer_local.events import Progress
from glimmer_local.options import ALIASES

# The drafter that is published for each model, which `--draft auto` uses.
PUBLISHERS = {
    ALIASES["glimmer"]: "meta-models/Muse-Glimmer-30B-assistant",
    ALIASES["glimmer-gguf"]: ALIASES["glimmer-gguf"],  # The same repository holds a dflash file.
}


@dataclass(frozen=True)
class DrafterCheckpoint:
    name: str
    config: ConfigReader
    index: Index
    # This is set while the weights are still on the hub. It downloads them and returns the checkpoint on disk.
    fetch: Callable[[Callable[[Progress], None], Callable[[str, int], bool]], "DrafterCheckpoint"] | None = None


def drafter_name(model: str, draft: str) -> str | None:
    """The path or hub id that `--draft` stands for, or None if it needs no checkpoint."""
    if draft == "auto":
        return PUBLISHERS.get(ALIASES.get(model, model))
    if draft in ("none", "ngram"):
        return None
    return draft


def open_drafter_headers(name: str) -> DrafterCheckpoint:
    """Opens enough of a drafter for a plan. No weights are downloaded."""
    if dflash_files := file_names.drafters(Path(name).expanduser().glob("*"), quant=""):
        return _open(name, dflash_files[0], LocalFiles())
    location = resolve_model(name)
    if isinstance(location, Path):
        return _open(name, location, LocalFiles())
    if location.quant:
        return _open_hub_gguf(name, location.repository, location.quant)
    return _open_hub_folder(name, location.repository)


def _open_hub_gguf(name: str, repository: str, quant: str) -> DrafterCheckpoint:
    from glimmer_local.checkpoint.hub import cache, gguf_files
    from glimmer_local.checkpoint.hub.client import RemoteFiles

    if cached := gguf_files.find_cached_drafter(repository, quant):
        return _open(name, cached, LocalFiles())
    remote = RemoteFiles.from_hub(repository)
    candidates = file_names.drafters(remote.paths, quant)
    if not candidates:
        raise CheckpointError(f"{repository} has no dflash file of {quant}.")
    path = candidates[0]

    def fetch(on_progress: Callable[[Progress], None], confirm: Callable[[str, int], bool]) -> DrafterCheckpoint:
        remote.download([path], on_progress, confirm)
        if cache.main_snapshot(repository) is None:  # The snapshot of the repository's model stays the main one.
            cache.mark_as_main(repository, remote.commit)
        return _open(name, path, LocalFiles())

    return replace(_open(name, path, remote), fetch=fetch)


def _open_hub_folder(name: str, repository: str) -> DrafterCheckpoint:
    from glimmer_local.checkpoint.hub import cache, safetensors_files

    if cached := safetensors_files.find_cached_weights(repository):
        return _open(name, cached, LocalFiles())
    remote = safetensors_files.fetch_small_files(repository, with_tokenizer=False)

    def fetch(on_progress: Callable[[Progress], None], confirm: Callable[[str, int], bool]) -> DrafterCheckpoint:
        remote.download(shard_paths(remote.folder), on_progress, confirm)
        cache.mark_as_main(repository, remote.commit)
        return _open(name, remote.folder, LocalFiles())

    return replace(_open(name, remote.folder, remote), fetch=fetch)


def _open(name: str, path: Path, files: Files) -> DrafterCheckpoint:
    if path.is_dir():
        checkpoint = open_folder(path, files)
        return DrafterCheckpoint(name, checkpoint.config, checkpoint.index)
    config, index = open_drafter(path, files)
    return DrafterCheckpoint(name, config, index)
