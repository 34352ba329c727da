"""One quantization from a hub repository of GGUF files, with its vision tower."""

from collections.abc import Callable
from pathlib import Path

from glimmer_local.checkpoint import gguf_names, hub
from glimmer_local.errors import CheckpointError
from glimmer_local.events import Progress


def cached(repository: str, quant: str, vision: bool) -> Path | None:
    for paths in hub.cached_files(repository):
        for model in gguf_names.with_quant(paths, quant):
            if set(gguf_names.parts(model)) <= set(paths) and (not vision or gguf_names.towers(paths, model)):
                return model
    return None


def remote(repository: str, quant: str) -> tuple[Path, hub.RemoteFiles]:
    files = hub.RemoteFiles.of(repository)
    return gguf_names.choose(files.paths, quant, repository), files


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
    wanted = gguf_names.parts(model) + gguf_names.towers(files.paths, model)[:vision]
    hub.download(files, wanted, on_progress, confirm)
    hub.remember_snapshot(files)
    return model
