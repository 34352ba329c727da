"""Muse Glimmer on a desktop, inside a memory budget. Start with `load`.

Importing this package is quick: torch is imported when a model is first loaded.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from glimmer_local.errors import (
    CheckpointError,
    ContextError,
    DoesNotFitError,
    GlimmerError,
    GlimmerWarning,
    InputError,
)
from glimmer_local.events import Content, Event, Finished, Progress, Reasoning, Reply, Token, ToolCall
from glimmer_local.files import writable
from glimmer_local.options import LoadOptions, PackedFormat, RequestOptions, default_model

if TYPE_CHECKING:
    from glimmer_local.engine.model import Model
    from glimmer_local.engine.timing.throughput import Benchmark
    from glimmer_local.planning.planner import MemoryPlan
    from glimmer_local.tasks.doctor import Check
    from glimmer_local.tasks.evaluate import Evaluation
    from glimmer_local.tasks.quantize import Quantized

__all__ = [
    "CheckpointError",
    "Content",
    "ContextError",
    "DoesNotFitError",
    "Event",
    "Finished",
    "GlimmerError",
    "GlimmerWarning",
    "InputError",
    "Progress",
    "Reasoning",
    "Reply",
    "Token",
    "ToolCall",
    "bench",
    "diagnose",
    "evaluate",
    "load",
    "plan",
    "quantize",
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
        model: An alias, a hub id, `repo:QUANT`, a folder or a GGUF file. The default is `GLIMMER_MODEL` or `glimmer`.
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
        plan(name, **options)  # a model that will be refused is not worth a large download
        return confirm_download(repository, nbytes)

    from glimmer_local.checkpoint.locate import locate

    path = locate(name, checked, on_progress, confirm)
    from glimmer_local.engine.load import load_path

    return load_path(name, path, checked, on_progress, confirm_download, profile_path)


def plan(
    model: str | PathLike[str] | None = None,
    *,
    device_bandwidth: float | None = None,
    link_bandwidth: float | None = None,
    **options: Any,
) -> "MemoryPlan":
    """Where `load` would put every byte, from headers alone. With `device="cuda"` and a budget, it needs no GPU.

    Takes the same model and loading options as `load`, and raises the same errors. The bandwidths, in GB/s, are for
    its estimate of speed.
    """
    if not all(rate is None or 0 < rate < 1e6 for rate in (device_bandwidth, link_bandwidth)):
        raise InputError("A bandwidth is a number of GB/s above zero, such as 936.")
    name, checked = _checked(model, options)
    from glimmer_local.checkpoint.locate import open_headers
    from glimmer_local.planning.planner import plan_from_headers

    return plan_from_headers(name, open_headers(name, checked), checked, device_bandwidth, link_bandwidth)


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

    path = locate(name, replace(checked, text_only=True), on_progress, confirm_download)
    from glimmer_local.tasks.evaluate import evaluate_path

    return evaluate_path(path, text, max_tokens, checked, on_progress)


def quantize(
    model: str | PathLike[str],
    destination: str | PathLike[str],
    *,
    format: PackedFormat = "nvfp4",
    overwrite: bool = False,
    device: str | None = None,
    on_progress: Callable[[Progress], None] = lambda _: None,
    confirm_download: Callable[[str, int], bool] = lambda *_: True,
) -> "Quantized":
    """Write a 16-bit model again with a 4-bit decoder, as a folder that appears whole or not at all."""
    if format not in get_args(PackedFormat):
        raise InputError(f"--format must be one of {', '.join(get_args(PackedFormat))}, not {format!r}.")
    name, checked = _checked(model, {"quantize": format, "head": "exact", "device": device})
    from glimmer_local.checkpoint.locate import locate, open_checkpoint
    from glimmer_local.tasks.quantize import check_destination, quantize_checkpoint

    check_destination(folder := Path(destination).expanduser(), overwrite)
    checkpoint = open_checkpoint(locate(name, checked, on_progress, confirm_download), checked)
    return quantize_checkpoint(checkpoint, folder, checked, overwrite, on_progress)


def bench(
    model: str | PathLike[str] | None = None,
    *,
    prompt_tokens: int = 256,
    new_tokens: int = 32,
    rounds: int = 3,
    latencies: bool = True,
    on_progress: Callable[[Progress], None] = lambda _: None,
    confirm_download: Callable[[str, int], bool] = lambda *_: True,
    **options: Any,
) -> "Benchmark":
    """Prefill and decode speed on random tokens, their shares of what the machine can do, and some latencies."""
    name, checked = _checked(model, options)
    from glimmer_local.engine.timing.throughput import limits
    from glimmer_local.planning.target import Target

    measured = limits(Target.choose(checked))  # while memory is empty
    with load(name, on_progress=on_progress, confirm_download=confirm_download, **options) as loaded:
        return replace(loaded.bench(prompt_tokens, new_tokens, rounds, on_progress, latencies), limits=measured)


def diagnose(
    model: str | PathLike[str] | None = None,
    *,
    on_progress: Callable[[Progress], None] = lambda _: None,
    confirm_download: Callable[[str, int], bool] = lambda *_: True,
    **options: Any,
) -> Iterator["Check"]:
    """The checks of `glimmer doctor`, each as it ends. The arguments are those of `load`."""
    name, checked = _checked(model, options)
    from glimmer_local.checkpoint.locate import locate
    from glimmer_local.tasks.doctor.examine import examine

    return examine(
        name, lambda: locate(name, checked, on_progress, confirm_download), checked, on_progress, confirm_download
    )


def _checked(model: str | PathLike[str] | None, options: dict[str, Any]) -> tuple[str, LoadOptions]:
    if "memory_budget" in options:
        options.setdefault("vram_budget", options.pop("memory_budget"))
    return default_model() if model is None else fspath(model), LoadOptions.of(options)
