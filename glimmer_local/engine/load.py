"""Loading: read the headers, plan, and only then allocate and read weights."""

import time
from collections.abc import Callable
from pathlib import Path

import torch

from glimmer_local.checkpoint.safetensors import index_folder
from glimmer_local.engine.blueprint import read_blueprint
from glimmer_local.engine.budget import plan_within, resolve_budget
from glimmer_local.engine.footprint import footprint, runtime_allowance
from glimmer_local.engine.generate import Engine, stop_ids
from glimmer_local.engine.model import Model
from glimmer_local.engine.placement import place
from glimmer_local.engine.runner import Runner
from glimmer_local.engine.target import Target
from glimmer_local.events import Progress
from glimmer_local.model.attention import checked_attention
from glimmer_local.model.cache import allocate_cache
from glimmer_local.options import LoadOptions
from glimmer_local.prompt.builder import PromptBuilder
from glimmer_local.settings import Settings
from quantized.kernels.select import Kernels


def load_folder(folder: Path, options: LoadOptions, on_progress: Callable[[Progress], None]) -> Model:
    started = time.perf_counter()
    target = Target.choose(options)
    target.require()
    blueprint = read_blueprint(folder, index_folder(folder), options)
    budget_bytes = resolve_budget(options.vram_budget, target)
    plan = plan_within(
        footprint(blueprint, target, runtime_allowance(blueprint, target), options.prefill_chunk), budget_bytes
    )
    prompts = PromptBuilder(folder, blueprint.vision.processor if blueprint.vision else None)
    defaults = Settings.read(folder / "generation_config.json", required=False)
    stops = stop_ids(defaults, prompts)
    text = blueprint.decoder.config
    device = target.open()
    try:
        with torch.inference_mode(), device.current():
            kernels = Kernels(device.where, target.dtype, target.exact)
            attention = checked_attention(text.heads, text.kv_heads, text.head_size, device.where, target.dtype)
            placed = place(blueprint, plan, device, kernels, target.is_cuda, on_progress)
            cache = allocate_cache(text, blueprint.context, target.cache_dtype, device.where, attention)
            runner = Runner(
                blueprint, placed, cache, plan.pace, torch.empty(0, dtype=target.dtype, device=device.where)
            )
            device.synchronize()
    except BaseException:
        device.close()
        raise
    engine = Engine(runner, prompts, defaults, stops, text.vocabulary, blueprint.context, time.perf_counter() - started)
    return Model(engine, device, plan, budget_bytes)
