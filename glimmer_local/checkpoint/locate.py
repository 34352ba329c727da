"""From what the user typed to a checkpoint. Nothing here imports torch until a model has been found."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from glimmer_local.checkpoint.gguf import file_names
from glimmer_local.errors import CheckpointError, InputError
from glimmer_local.events import Progress
from glimmer_local.options import LoadOptions

if TYPE_CHECKING:
    from glimmer_local.checkpoint.source import Checkpoint, Files

ALIASES = {
    "glimmer": "RedHatAI/Muse-Glimmer-30B-NVFP4",
    "glimmer-gguf": "meta-models/Muse-Glimmer-30B-GGUF:Q4_K_M",
    "smol": "HuggingFaceTB/SmolVLM-256M-Instruct",
}


def locate(
    model: str, options: LoadOptions, on_progress: Callable[[Progress], None], confirm: Callable[[str, int], bool]
) -> Path:
    """A folder or a GGUF file, downloaded if need be."""
    found = path_or_repository(model)
    if isinstance(found, Path):
        return found
    from glimmer_local.checkpoint.hub import client, gguf_files

    repository, _, quant = found.partition(":")
    if quant:
        return gguf_files.fetch(repository, quant, _needs_tower(options), on_progress, confirm)
    return client.fetch(repository, on_progress, confirm)


def open_checkpoint(path: Path, options: LoadOptions, files: "Files | None" = None) -> "Checkpoint":
    from glimmer_local.checkpoint.folder import open_folder
    from glimmer_local.checkpoint.gguf.model import open_gguf
    from glimmer_local.checkpoint.source import LocalFiles

    mmproj = None if options.mmproj is None else Path(options.mmproj).expanduser()
    if not path.is_dir():
        return open_gguf(path, files or LocalFiles(), mmproj, options.text_only)
    if mmproj:
        raise InputError(f"--mmproj is for a GGUF model, and {path} has its own vision weights. Leave it out.")
    return open_folder(path, files or LocalFiles())


def open_headers(model: str, options: LoadOptions) -> "Checkpoint":
    """Enough for a plan. No weights are downloaded."""
    found = path_or_repository(model)
    if isinstance(found, Path):
        return open_checkpoint(found, options)
    from glimmer_local.checkpoint.hub import client, gguf_files

    repository, _, quant = found.partition(":")
    if path := gguf_files.cached(repository, quant, _needs_tower(options)) if quant else client.cached(repository):
        return open_checkpoint(path, options)
    path, files = (
        gguf_files.remote(repository, quant) if quant else client.remote(repository, leave_out="tokenizer.json")
    )
    return open_checkpoint(path, options, files)


def path_or_repository(model: str) -> Path | str:
    """An alias wins over a folder of the same name: `glimmer` is also a likely name for a clone of this project."""
    if model in ALIASES:
        return ALIASES[model]
    path = Path(model).expanduser()
    if path.is_file():
        if file_names.is_gguf(path) or _starts_as_gguf(path):
            return path
        if path.suffix not in (".safetensors", ".json"):
            raise CheckpointError(
                f"{path} is neither GGUF nor safetensors. Give a .gguf file, or a folder with config.json."
            )
        path = path.parent
    models = file_names.text_models(path.glob("*")) if model else []
    if (path / "config.json").is_file() and (not models or any(path.glob("*.safetensors"))):
        return path
    if len(models) > 1:
        raise CheckpointError(f"{path} holds several models. Give one: {', '.join(one.name for one in models[:12])}.")
    if models:
        return models[0]
    if model and path.is_dir():
        raise CheckpointError(f"{path} has no config.json and no GGUF model. Give the folder that holds a checkpoint.")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?", model) or file_names.is_gguf(path):
        raise CheckpointError(
            f"There is no model at {model!r}. Give a folder, a .gguf file, a hub id (owner/name, or owner/name:QUANT) "
            f"or an alias: {', '.join(ALIASES)}."
        )
    return model


def _needs_tower(options: LoadOptions) -> bool:
    return not options.text_only and options.mmproj is None


def _starts_as_gguf(path: Path) -> bool:
    """Ollama keeps its files under their hashes."""
    try:
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False
