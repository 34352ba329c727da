"""Loading: read the headers, plan, warm up, check the plan against what that took, and only then read weights."""

import random
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import torch

from glimmer_local.checkpoint.locate import open_checkpoint
from glimmer_local.checkpoint.source import Checkpoint
from glimmer_local.engine.blueprint import Blueprint, read_blueprint
from glimmer_local.engine.budget import resolve_budgets
from glimmer_local.engine.depth import Depth
from glimmer_local.engine.features import FeatureStore
from glimmer_local.engine.footprint import GROWTH_BYTES, checkpoint_count, step_buffers
from glimmer_local.engine.generate import Engine, stop_ids
from glimmer_local.engine.guidance import Guidance
from glimmer_local.engine.model import Model
from glimmer_local.engine.placement import place
from glimmer_local.engine.planning import MemoryPlan, Planner
from glimmer_local.engine.prefix import Prefix
from glimmer_local.engine.profile import Profiler
from glimmer_local.engine.room import Room
from glimmer_local.engine.runner import Runner
from glimmer_local.engine.speculate import Decoding, look_up
from glimmer_local.engine.stepping import Stepper
from glimmer_local.engine.target import Target
from glimmer_local.engine.warm_up import warm_kernels
from glimmer_local.errors import CheckpointError, GlimmerWarning
from glimmer_local.events import Progress
from glimmer_local.model.attention import Attention, checked_attention
from glimmer_local.model.drafter import Drafter
from glimmer_local.model.step import Step, checked_step
from glimmer_local.options import LoadOptions
from glimmer_local.prompt.builder import PromptBuilder
from glimmer_local.prompt.template import Template
from glimmer_local.prompt.tokenizer import Tokenizer
from glimmer_local.units import format_bytes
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
            blueprint = read_blueprint(checkpoint, options)
            planner = Planner(checkpoint, blueprint, options, target, budgets, streams_all=streams_all).drafting(model)
            profiler.plan = planner.plan()
            if (fetched := _with_drafters_weights(planner, on_progress, confirm)) is not planner:
                planner, profiler.plan = fetched, fetched.plan()
            meter.hold(profiler.plan.budget_bytes)
            on_progress(Progress("load", 0, sum(recipe.layout.nbytes for recipe in planner.blueprint.recipes)))
            prompts, defaults = _prompt_builder(checkpoint, planner.blueprint), checkpoint.generation()
            stops = stop_ids(defaults, prompts)
            meter.trim()
            device = resources.enter_context(closing(target.open()))
            with torch.inference_mode(), device.current():
                kernels, attention = _warm_up(planner.blueprint, target)
                step = _fused_step(planner, attention)
                meter.trim()
                profiler.runtime_bytes = meter.used_bytes()
                profiler.plan = _checked(profiler.plan, planner, profiler.runtime_bytes)
                runner = _runner(planner, profiler, device, kernels, attention, resources, on_progress)
                runner = _with_step(runner, step, device) if step else runner
                meter.trim()
                meter.hold(profiler.plan.budget_bytes)  # graphs take memory outside the allocator
        propose = runner.draft if runner.drafter else look_up if options.draft == "ngram" else None
        decoding = Decoding(runner, propose, Depth(None if options.draft_depth == "auto" else int(options.draft_depth)))
        guidance = Guidance(prompts.tokenizer, planner.blueprint.vocabulary)
        engine = Engine(runner, decoding, prompts, guidance, defaults, stops, time.perf_counter() - started, profiler)
        try:
            return Model(engine, device, profiler.plan, resources.pop_all())
        finally:
            # Compilers leave tracebacks behind that hold this frame, and it would keep the weights after `close`.
            del runner, step, propose, decoding, engine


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
    attention: Attention,
    resources: ExitStack,
    on_progress: Callable[[Progress], None],
) -> Runner:
    """Allocates what the plan says, and reads the weights."""
    blueprint, target, plan = planner.blueprint, planner.target, profiler.plan
    assert plan
    profiler.ledger.meter.hold(plan.budget_bytes)
    placed = place(blueprint, plan.placement, device, kernels, on_progress)
    resources.callback(placed.staging.hand_to, None)  # a cycle, which would keep the weights after `close`
    profiler.pinned_bytes, profiler.ledger.streamed_bytes = placed.pinned_bytes, placed.staging.streamed
    layout = blueprint.cache_layout(target.cache_dtype)
    cache, drafting = layout.allocate(device.where, attention), blueprint.drafter
    device.synchronize()
    return Runner(
        blueprint=blueprint,
        placed=placed,
        cache=cache.layers,
        prefix=Prefix(cache, checkpoint_count(layout, target)),
        pace=plan.placement.pace,
        like=torch.empty(0, dtype=target.dtype, device=device.where),
        features=resources.enter_context(closing(FeatureStore(blueprint.decoder.config.width, target.dtype))),
        room=Room(profiler.ledger.meter, None if target.is_cuda else plan.budget_bytes, placed.staging),
        enter=profiler.enter,
        drafter=Drafter(drafting.config, placed.drafter, cache.drafter_rings, attention) if drafting else None,
    )


def _prompt_builder(checkpoint: Checkpoint, blueprint: Blueprint) -> PromptBuilder:
    tokenizer = Tokenizer(checkpoint.tokenizer, checkpoint.tokenizer_path)
    template = Template(checkpoint.template(), checkpoint.tokens(), checkpoint.path)
    if vision := blueprint.vision:
        return PromptBuilder(tokenizer, template, vision.processor, vision.videos)
    return PromptBuilder(tokenizer, template, None, why_no_vision=checkpoint.why_no_vision)


def _warm_up(blueprint: Blueprint, target: Target) -> tuple[Kernels, Attention]:
    """Compile and check every kernel while memory is empty. They need only the formats and shapes."""
    kernels = warm_kernels(blueprint, target)
    text = blueprint.decoder.config
    sample = torch.ones(32, 32, dtype=target.dtype, device=target.where)
    codec = blueprint.codec if blueprint.cache_layout(target.cache_dtype).packs else None
    return kernels, checked_attention(text.heads, text.kv_heads, text.head_size, codec, sample, target.exact)


def _fused_step(planner: Planner, attention: Attention) -> Step | None:
    """Exact arithmetic is left to the plain blocks."""
    blueprint, target = planner.blueprint, planner.target
    buffers, layout = step_buffers(blueprint, target, planner.options), blueprint.cache_layout(target.cache_dtype)
    interleaved = any(blueprint.blocks[0].interleaved_heads.values())
    return None if target.exact else checked_step(buffers, layout, attention, target.where, interleaved)


def _with_step(runner: Runner, step: Step, device: Device) -> Runner:
    if select.family(device.where) == "cpu":
        from quantized.kernels.cpu.launching import share_threads

        return replace(runner, stepper=Stepper(step, runner.placed, runner.cache, pads=False, ready=share_threads))
    stepper, chance = Stepper(step, runner.placed, runner.cache, pads=True, ready=lambda: None), random.Random(0)
    tokens, context = range(runner.blueprint.vocabulary), runner.blueprint.context
    runs = stepper.capture(device.capture, lambda count: runner.host_inputs(chance.choices(tokens, k=count)), context)
    return replace(runner, stepper=stepper) if runs else runner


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
