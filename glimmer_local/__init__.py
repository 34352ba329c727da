"""Muse Glimmer on a desktop, inside a memory budget. Start with `load`.

Importing this package is quick: torch is imported when a model is first loaded.
"""

from collections.abc import Callable
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from glimmer_local.errors import CheckpointError, DoesNotFitError, GlimmerError, GlimmerWarning, InputError
from glimmer_local.events import Content, Event, Finished, Progress, Reasoning, Reply
from glimmer_local.options import LoadOptions, default_model

if TYPE_CHECKING:
    from glimmer_local.engine.model import Model

__all__ = [
    "CheckpointError",
    "Content",
    "DoesNotFitError",
    "Event",
    "Finished",
    "GlimmerError",
    "GlimmerWarning",
    "InputError",
    "Progress",
    "Reasoning",
    "Reply",
    "load",
]


def load(
    model: str | PathLike[str] | None = None,
    *,
    on_progress: Callable[[Progress], None] = lambda _: None,
    confirm_download: Callable[[str, int], bool] = lambda *_: True,
    **options: Any,
) -> "Model":
    """Load a model. Close it, or use it in a `with` block, to give its memory back.

    Args:
        model: An alias (`glimmer`, `smol`), a hub id or a folder. The default is `GLIMMER_MODEL`, or else `glimmer`.
        on_progress: Told how far the download and the loading have come.
        confirm_download: Asked, with the hub id and the size in bytes, before a download of many GB.
        **options: The command's loading options as keywords, such as `vram_budget="22GB"`: see `LoadOptions`.

    Raises:
        InputError: An option or the checkpoint cannot be used.
        DoesNotFitError: No plan fits the budget. The message names the smallest that does.
    """
    if "memory_budget" in options:
        options.setdefault("vram_budget", options.pop("memory_budget"))
    checked = LoadOptions.of(options)
    from glimmer_local.checkpoint.locate import locate

    folder = locate(default_model() if model is None else fspath(model), on_progress, confirm_download)
    from glimmer_local.engine.load import load_folder

    return load_folder(folder, checked, on_progress)
