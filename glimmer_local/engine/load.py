"""Loading: read the headers, plan, warm up, check the plan against what that took, and only then read weights."""

import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import torch

from glimmer_local.checkpoint.locate import open_checkpoint
from glimmer_local.checkpoint.source import Checkpoint
from glimmer_local.engine.fast_paths import FastPaths, checked_fast_paths
from glimmer_local.engine.generate import Engine, stop_ids
from glimmer_local.engine.graphs import StepRunner
from glimmer_local.engine.image_cache import ImageCache
from glimmer_local.engine.memory_guard import Profiler
from glimmer_local.engine.model import Model
from glimmer_local.engine.placement import place
from glimmer_local.engine.prefix_cache import PrefixCache
from glimmer_local.engine.room import Room
from glimmer_local.engine.runner import Runner
from glimmer_local.engine.speculate import Decoding, look_up
from glimmer_local.engine.warm_up import warm_kernels
from glimmer_local.errors import CheckpointError, GlimmerWarning
from glimmer_local.events import Progress
from glimmer_local.model.cache import Cache
from glimmer_local.model.drafter import Drafter
from glimmer_local.model.fused_drafter import FusedDrafter
from glimmer_local.options import LoadOptions
from glimmer_local.planning.budget import resolve_budgets
from glimmer_local.planning.footprint import GROWTH_BYTES, checkpoint_count, step_layout
from glimmer_local.planning.model_spec import ModelSpec, read_model_spec
from glimmer_local.planning.planner import MemoryPlan, Planner
from glimmer_local.planning.target import Target
from glimmer_local.prompt.builder import PromptBuilder
from glimmer_local.prompt.template import Template
from glimmer_local.prompt.tokenizer import Tokenizer
from glimmer_local.sampling.draft_depth import DraftDepth
from glimmer_local.sampling.grammar_masks import GrammarMasks
from glimmer_local.units import format_bytes
from offload.bank import HostBank
from offload.device import Device
from quantized.kernels import select
from quantized.kernels.select import Kernels


def load_path(
    model: str,
    path: Path,
    options: LoadOptions,
    on_progress: Callable[[Progress], None],
    confirm: Callable[[str, int], bool] = lambda *_: True,
    profile_path: Path | None = None,
    streams_all: bool = False,
) -> Model:
    started, target = time.perf_counter(), Target.choose(options)
    target.require()
    with ExitStack() as resources:
        meter = resources.enter_context(closing(target.meter()))
        profiler = Profiler(meter, profile_path)
        with profiler.running("load"):
            checkpoint, budgets = open_checkpoint(path, options), resolve_budgets(options, target, meter)
            spec = read_model_spec(checkpoint, options)
            planner = Planner(checkpoint, spec, options, target, budgets, streams_all=streams_all).drafting(model)
            profiler.plan = planner.plan()
            if (fetched := _with_drafters_weights(planner, on_progress, confirm)) is not planner:
                planner, profiler.plan = fetched, fetched.plan()
            meter.hold(profiler.plan.budget_bytes)
            on_progress(Progress("load", 0, sum(bank_spec.layout.nbytes for bank_spec in planner.spec.bank_specs)))
            prompts, defaults = _prompt_builder(checkpoint, planner.spec), checkpoint.generation()
            stops = stop_ids(defaults, prompts)
            meter.trim()
            device = resources.enter_context(closing(target.open()))
            with torch.inference_mode(), device.current():
                kernels = warm_kernels(planner.spec, target)
                meter.trim()  # or lasting buffers would be cut from the larger blocks that tuning has freed
                paths = checked_fast_paths(planner.spec, target, step_layout(planner.spec, target, options))
                meter.trim()
                profiler.runtime_bytes = meter.used_bytes()
                profiler.plan = _checked(profiler.plan, planner, profiler.runtime_bytes)
                runner = _runner(planner, profiler, device, kernels, paths, resources, on_progress)
                meter.trim()
                meter.hold(profiler.plan.budget_bytes)  # graphs take memory outside the allocator
        propose = runner.draft if runner.drafter else look_up if options.draft == "ngram" else None
        decoding = Decoding(
            runner, propose, DraftDepth(None if options.draft_depth == "auto" else int(options.draft_depth))
        )
        grammar_masks = GrammarMasks(prompts.tokenizer, planner.spec.vocabulary)
        engine = Engine(
            runner, decoding, prompts, grammar_masks, defaults, stops, time.perf_counter() - started, profiler
        )
        try:
            return Model(engine, device, profiler.plan, resources.pop_all())
        finally:
            # Compilers leave tracebacks behind that hold this frame, and it would keep the weights after `close`.
            del runner, paths, propose, decoding, engine


def _with_drafters_weights(
    planner: Planner, on_progress: Callable[[Progress], None], confirm: Callable[[str, int], bool]
) -> Planner:
    if planner.drafter and planner.drafter.fetch:
        try:
            planner = planner.with_drafter(planner.drafter.fetch(on_progress, confirm))
        except CheckpointError as error:
            planner = planner.without_drafter(error)
    for note in planner.notes:
        warnings.warn(note, GlimmerWarning, stacklevel=2)
    return planner


def _runner(
    planner: Planner,
    profiler: Profiler,
    device: Device,
    kernels: Kernels,
    paths: FastPaths,
    resources: ExitStack,
    on_progress: Callable[[Progress], None],
) -> Runner:
    """Allocates what the plan says, and reads the weights."""
    spec, target, plan = planner.spec, planner.target, profiler.plan
    assert plan
    profiler.ledger.meter.hold(plan.budget_bytes)
    placed = place(spec, plan.placement, device, kernels, on_progress)
    resources.callback(placed.staging.hand_to, None)  # a cycle, which would keep the weights after `close`
    profiler.ledger.streamed_bytes = placed.staging.streamed
    layout = spec.cache_layout(target.cache_dtype)
    cache = layout.allocate(device.where, paths.attention, paths.seal)
    copies = [HostBank(layout.ring_bytes) for _ in range(checkpoint_count(layout, target))]
    profiler.pinned_bytes = placed.pinned_bytes
    if plan.placement.pins_checkpoints:
        profiler.pinned_bytes += sum(bank.nbytes for bank in takewhile(device.pin, copies))
    drafter = None
    if spec.drafter:
        drafter = Drafter(spec.drafter.config, placed.drafter, cache.drafter_rings, paths.attention)
    device.synchronize()
    runner = Runner(
        spec=spec,
        placed=placed,
        cache=cache.layers,
        prefix=PrefixCache(cache, [bank.bytes.zero_() for bank in copies], device.synchronize),
        schedule=plan.placement.schedule,
        like=torch.empty(0, dtype=target.dtype, device=device.where),
        features=resources.enter_context(closing(ImageCache(spec.decoder.config.width, target.dtype))),
        room=Room(profiler.ledger.meter, None if target.is_cuda else plan.budget_bytes, placed.staging),
        enter=profiler.enter,
        drafter=drafter,
        new_segment=paths.prefill,
        vision_block=paths.tower,
    )
    return _with_step(runner, paths, cache, device)


def _prompt_builder(checkpoint: Checkpoint, spec: ModelSpec) -> PromptBuilder:
    tokenizer = Tokenizer(checkpoint.tokenizer, checkpoint.tokenizer_path)
    template = Template(checkpoint.template(), checkpoint.tokens(), checkpoint.path)
    if vision := spec.vision:
        return PromptBuilder(tokenizer, template, vision.processor, vision.videos)
    return PromptBuilder(tokenizer, template, None, why_no_vision=checkpoint.why_no_vision)


def _with_step(runner: Runner, paths: FastPaths, cache: Cache, device: Device) -> Runner:
    if not (step := paths.step):
        return runner
    if select.family(device.where) == "cpu":
        from quantized.kernels.cpu.launching import share_threads

        return replace(runner, step_runner=StepRunner(step, runner.placed, cache, pads=False, ready=share_threads))
    step_runner = StepRunner(step, runner.placed, cache, pads=True, ready=lambda: None)
    context = runner.spec.context
    if not step_runner.capture(device.capture, runner.host_inputs, context):
        return runner
    fused = None
    if runner.drafter and paths.drafter:
        head = runner.spec.decoder.head_module
        taps = [step.taps[layer] for layer in runner.drafter.config.taps]
        eager = FusedDrafter.bound(
            runner.drafter, paths.drafter, taps, step.scores, lambda x, out: runner.placed.head.bind(x, {head: out})
        )
        fused = step_runner.capture_drafter(eager, device.capture, runner.spec.embedding.rows, context)
    return replace(runner, step_runner=step_runner, fused_drafter=fused)


def _checked(plan: MemoryPlan, planner: Planner, runtime_bytes: int) -> MemoryPlan:
    allowance, needed = plan.resident_bytes["runtime"], runtime_bytes + GROWTH_BYTES[plan.device]
    if needed <= allowance:
        return plan
    revised = planner.plan(needed)
    before, after = (one.blocks["decoder"]["streamed"] for one in (plan, revised))
    if after != before:
        warnings.warn(
            f"The runtime needs {format_bytes(needed)} here, where the plan allowed "
            f"{format_bytes(allowance)}. To hold the budget, {after} decoder blocks stream instead of {before}.",
            GlimmerWarning,
            stacklevel=2,
        )
    return revised
