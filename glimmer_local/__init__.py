"""Muse Glimmer on a desktop, inside a memory budget. Start with `load`.

Importing this package is quick: torch is imported when a model is first loaded.
"""

from collections.abc import Callable
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from glimmer_local.errors import CheckpointError, DoesNotFitError, GlimmerError, GlimmerWarning, InputError
from glimmer_local.events import Content, Event, Finished, Progress, Reasoning, Reply
from glimmer_local.folders import writable
from glimmer_local.options import LoadOptions, RequestOptions, default_model

if TYPE_CHECKING:
    from glimmer_local.engine.evaluate import Evaluation
    from glimmer_local.engine.model import Model
    from glimmer_local.engine.planning import MemoryPlan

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
    "evaluate",
    "load",
    "plan",
]


def load(
    model: str | PathLike[str] | None = None,
    *,
    on_progress: Callable[[Progress], None] = lambda _: None,
    confirm_download: Callable[[str, int], bool] = lambda *_: True,
    memory_profile: str | PathLike[str] | None = None,
    **options: Any,
) -> "Model":
    """Load a model. Close it, or use it in a `with` block, to give its memory back.

    Args:
        model: An alias (`glimmer`, `smol`), a hub id or a folder. The default is `GLIMMER_MODEL`, or else `glimmer`.
        on_progress: Told how far the download and the loading have come.
        confirm_download: Asked, with the hub id and the size in bytes, before a download of many GB.
        memory_profile: A file to keep a profile in. It is rewritten as the load and each request end, well or not.
        **options: The command's loading options as keywords, such as `vram_budget="22GB"`: see `LoadOptions`.

    Raises:
        InputError: An option or the checkpoint cannot be used.
        DoesNotFitError: No plan fits the budget. The message names the smallest that does.
    """
    name, checked = _checked(model, options)
    profile_path = None if memory_profile is None else writable(memory_profile, "--memory-profile")

    def confirm(repository: str, nbytes: int) -> bool:
        plan(repository, **options)  # a model that will be refused is not worth a large download
        return confirm_download(repository, nbytes)

    from glimmer_local.checkpoint.locate import locate

    folder = locate(name, on_progress, confirm)
    from glimmer_local.engine.load import load_folder

    return load_folder(folder, checked, on_progress, profile_path)


def plan(model: str | PathLike[str] | None = None, **options: Any) -> "MemoryPlan":
    """Where `load` would put every byte, from headers alone. With `device="cuda"` and a budget, it needs no GPU.

    Takes the same model and loading options as `load`, and raises the same errors.
    """
    name, checked = _checked(model, options)
    from glimmer_local.checkpoint.headers import read_headers
    from glimmer_local.engine.planning import plan_from_headers

    return plan_from_headers(*read_headers(name), checked)


def evaluate(
    text: str,
    model: str | PathLike[str] | None = None,
    *,
    max_tokens: int | None = None,
    on_progress: Callable[[Progress], None] = lambda _: None,
    confirm_download: Callable[[str, int], bool] = lambda *_: True,
    **options: Any,
) -> "Evaluation":
    """Perplexity on the first `max_tokens` (4,096) of a text, and KL divergence from the checkpoint run exactly.

    The other arguments are those of `load`.
    """
    name, checked = _checked(model, options)
    RequestOptions(max_tokens=max_tokens)
    from glimmer_local.checkpoint.locate import locate

    folder = locate(name, on_progress, confirm_download)
    from glimmer_local.engine.evaluate import evaluate_folder

    return evaluate_folder(folder, text, max_tokens, checked, on_progress)


def _checked(model: str | PathLike[str] | None, options: dict[str, Any]) -> tuple[str, LoadOptions]:
    if "memory_budget" in options:
        options.setdefault("vram_budget", options.pop("memory_budget"))
    return default_model() if model is None else fspath(model), LoadOptions.of(options)
