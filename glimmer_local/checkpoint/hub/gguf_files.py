"""One quantization from a hub repository of GGUF files, with its vision tower."""

from collections.abc import Callable
from pathlib import Path

from glimmer_local.checkpoint.gguf import file_names
from glimmer_local.checkpoint.hub import client
from glimmer_local.errors import CheckpointError
from glimmer_local.events import Progress


def cached(repository: str, quant: str, vision: bool) -> Path | None:
    for paths in client.cached_files(repository):
        for model in file_names.with_quant(paths, quant):
            if set(file_names.parts(model)) <= set(paths) and (not vision or file_names.towers(paths, model)):
                return model
    return None


def remote(repository: str, quant: str) -> tuple[Path, client.RemoteFiles]:
    files = client.RemoteFiles.of(repository)
    return file_names.choose(files.paths, quant, repository), files


def fetch(
    repository: str,
    quant: str,
    vision: bool,
    on_progress: Callable[[Progress], None],
    confirm: Callable[[str, int], bool],
) -> Path:
    if model := cached(repository, quant, vision):
        return model
    try:
        model, files = remote(repository, quant)
    except CheckpointError:
        if text_alone := cached(repository, quant, vision=False):  # its repository may have no tower at all
            return text_alone
        raise
    wanted = file_names.parts(model) + file_names.towers(files.paths, model)[:vision]
    client.download(files, wanted, on_progress, confirm)
    client.remember_snapshot(files)
    return model
