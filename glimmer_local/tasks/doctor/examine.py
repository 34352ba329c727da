"""The order of the checks, and those that load the model. One that cannot run fails, and the rest go on."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from PIL import Image

from glimmer_local.checkpoint.locate import open_checkpoint
from glimmer_local.checkpoint.source import Checkpoint
from glimmer_local.engine.load import load_path
from glimmer_local.engine.model import Model
from glimmer_local.errors import GlimmerError
from glimmer_local.events import Progress
from glimmer_local.options import LoadOptions
from glimmer_local.planning.model_spec import ModelSpec, read_model_spec
from glimmer_local.planning.target import Target
from glimmer_local.tasks.doctor import REPORT, Check, kernels, machine, published
from glimmer_local.tasks.doctor.tilings import tilings
from glimmer_local.units import format_bytes
from quantized.kernels import select
from quantized.kernels.verify import KernelWarning, reason_of

CPU_IMAGE_TOKENS = 256  # the largest image would take a CPU a quarter of an hour
Confirm = Callable[[str, int], bool]


def examine(
    name: str, find: Callable[[], Path], options: LoadOptions, on_progress: Callable[[Progress], None], confirm: Confirm
) -> Iterator[Check]:
    yield machine.versions()
    target = Target.choose(options)
    try:
        target.require()
    except GlimmerError as error:
        yield _failed("device", error)
        return
    yield from _tried("device", lambda: [machine.device(target, options.device != "auto")])
    yield from _tried("memory", lambda: machine.transfers(target))
    yield from _tried("pinning", lambda: [machine.pinning(target)])
    if not target.is_cuda and options.image_max_tokens is None:
        options = replace(options, image_max_tokens=CPU_IMAGE_TOKENS)
    try:
        checkpoint = open_checkpoint(path := find(), options)
        spec = read_model_spec(checkpoint, options)
    except GlimmerError as error:
        yield _failed("model", error)
        return
    yield from _tried("disk", lambda: [machine.disk(spec.embedding.table.file.path)])
    loads = _Loads(name, path, options, target, on_progress, confirm)
    yield from _tried("model", lambda: loads.checks(checkpoint, spec))
    with torch.cuda.device(target.where.index if target.where.type == "cuda" else -1):
        products = list(_tried("products", lambda: kernels.products(spec, target)))
        if select.family(target.where) == "gpu":
            products += _tried("tiling", lambda: tilings(spec, target))
    yield from products
    if not target.is_cuda:
        yield from _tried("threads", lambda: [machine.threads()])


def _tried(name: str, checks: Callable[[], Iterable[Check]]) -> Iterator[Check]:
    try:
        yield from checks()
    except Exception as error:
        yield _failed(name, error)


def _failed(name: str, error: Exception) -> Check:
    """Our own errors end with their remedy."""
    cause, stop, remedy = str(error).partition(". ")
    return (
        Check(name, "failed", cause, remedy)
        if isinstance(error, GlimmerError) and stop
        else Check(name, "failed", reason_of(error), REPORT)
    )


@dataclass(frozen=True)
class _Loads:
    name: str
    path: Path
    options: LoadOptions
    target: Target
    on_progress: Callable[[Progress], None]
    confirm: Confirm

    def checks(self, checkpoint: Checkpoint, spec: ModelSpec) -> Iterator[Check]:
        with self._loaded(self.options) as (model, fallbacks):
            plan = model.plan
            blocks = plan.blocks["decoder"]
            settings = ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in plan.settings.items())
            yield Check(
                "model",
                "ok",
                f"{self.name}: {blocks['resident']} blocks resident, {blocks['streamed']} streamed, {settings}",
            )
            yield from self._fast_paths(model, fallbacks)
            expected = self._logprobs(model)
            if model.abilities["image"]:
                largest = Image.linear_gradient("L").resize((1792, 1792))
                model.chat([{"role": "user", "content": [{"type": "image", "image": largest}]}], max_tokens=2)
            yield _peak(model)
            yield from published.outputs(model, checkpoint, spec)
        if not blocks["resident"]:
            yield Check("streaming", "skipped", "no block is resident at this budget, so there is nothing to compare")
            return
        with self._loaded(replace(self.options, prefill_chunk=int(plan.settings["prefill_chunk"])), True) as (model, _):
            same = self._logprobs(model) == expected
        detail = f"with every block streamed, the logits are {'the same, bit for bit' if same else 'different'}"
        yield Check.of(
            "streaming", same, detail, f"Until it is mended, use a budget at which nothing streams. {REPORT}"
        )

    @contextmanager
    def _loaded(self, options: LoadOptions, streams_all: bool = False) -> Iterator[tuple[Model, list[str]]]:
        with warnings.catch_warnings(record=True, action="always", category=KernelWarning) as caught:
            model = load_path(self.name, self.path, options, self.on_progress, self.confirm, streams_all=streams_all)
        with model:
            for other in (one for one in caught if one.category is not KernelWarning and not streams_all):
                warnings.warn(other.message, stacklevel=1)
            yield model, [str(one.message) for one in caught if one.category is KernelWarning]

    def _fast_paths(self, model: Model, fallbacks: list[str]) -> Iterator[Check]:
        of_graphs = [text for text in fallbacks if "graphs" in text]
        others = [text for text in fallbacks if text not in of_graphs]
        fine = f"attention, products{' and the fused kernels' * model.fuses} match their twins"
        yield Check.of("kernels at load", not others, " ".join(others) or fine, kernels.remedy(self.target))
        if of_graphs or model.graphs:
            detail = " ".join(of_graphs) or f"{model.graphs} captured, and a replay gives what the step does"
            yield Check.of("graphs", not of_graphs, detail, f"Answers are still right. Update the driver. {REPORT}")
        else:
            yield Check("graphs", "skipped", "they need the fast kernels" if self.target.is_cuda else "no GPU")

    def _logprobs(self, model: Model) -> object:
        """Drafts are checked several to a pass, as timing decides, and would round differently."""
        question = [{"role": "user", "content": "Hello"}]
        return model.chat(question, temperature=0, max_tokens=2, logprobs=64, current_date="2026-01-01").logprobs


def _peak(model: Model) -> Check:
    peak, plan = model.peak_bytes, model.plan
    detail = "{} measured, {} planned, {} allowed".format(
        *map(format_bytes, (peak, plan.peak_bytes, plan.budget_bytes))
    )
    remedy = f"Lower --vram-budget by {format_bytes(peak - plan.peak_bytes)} more than you need to. {REPORT}"
    return Check.of(
        "peak memory", peak <= plan.peak_bytes, detail, remedy, "failed" if peak > plan.budget_bytes else "warning"
    )
