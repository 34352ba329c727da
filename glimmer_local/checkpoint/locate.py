"""From what the user typed to a folder."""

import re
from collections.abc import Callable
from pathlib import Path

from glimmer_local.errors import CheckpointError
from glimmer_local.events import Progress

ALIASES = {
    "glimmer": "RedHatAI/Muse-Glimmer-30B-NVFP4",
    "smol": "HuggingFaceTB/SmolVLM-256M-Instruct",
}


def locate(model: str, on_progress: Callable[[Progress], None], confirm: Callable[[str, int], bool]) -> Path:
    found = folder_or_repository(model)
    if isinstance(found, Path):
        return found
    from glimmer_local.checkpoint.hub import fetch

    return fetch(found, on_progress, confirm)


def folder_or_repository(model: str) -> Path | str:
    """An alias wins over a folder of the same name: `glimmer` is also a likely name for a clone of this project."""
    if model in ALIASES:
        return ALIASES[model]
    path = Path(model).expanduser()
    if path.is_file():
        if path.suffix not in (".safetensors", ".json"):
            raise CheckpointError(f"{path} is not a safetensors checkpoint. Give the folder that holds config.json.")
        path = path.parent
    if (path / "config.json").is_file():
        return path
    if model and path.is_dir():
        raise CheckpointError(f"{path} has no config.json. Give the folder that holds a safetensors checkpoint.")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise CheckpointError(
            f"There is no model at {model!r}. Give a folder, a hub id (owner/name) or an alias: {', '.join(ALIASES)}."
        )
    return model
