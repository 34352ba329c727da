"""How many bytes a model needs in each phase, from its shapes. The planner sees only these numbers."""

import torch

from glimmer_local.engine.blueprint import Blueprint, Vision
from glimmer_local.engine.target import Target
from glimmer_local.model.attention import RUN_KEYS
from glimmer_local.model.cache import cache_bytes
from glimmer_local.model.config import GlimmerVisionConfig, TextConfig
from glimmer_local.model.vit import CHUNK_ROWS
from glimmer_local.units import MIB
from offload.plan import Footprint, Pace
from quantized.kernels.select import workspace_bytes
from quantized.nvfp4 import PACK_WORKSPACE_BYTES

CHUNKS = {"cuda": (1024, 512, 256, 128), "cpu": (256, 128, 64)}
SEGMENTS = (8192, 2048, 512)


def runtime_allowance(blueprint: Blueprint, target: Target) -> int:
    return (640 if target.is_cuda else 900 if torch.version.cuda else 600) * MIB


def footprint(blueprint: Blueprint, target: Target, runtime_bytes: int, prefill_chunk: int | None) -> Footprint:
    text, vision, context = blueprint.decoder.config, blueprint.vision, blueprint.context
    paces = []
    for chunk in [prefill_chunk] if prefill_chunk else CHUNKS[target.where.type]:
        for segment in (*(rows // chunk * chunk for rows in SEGMENTS if chunk < rows and chunk < context), chunk):
            held = min(segment, context) * text.width * target.dtype.itemsize
            paces.append(Pace(chunk, segment, held + _step_bytes(text, target, min(chunk, context), context)))
    return Footprint(
        runtime_bytes=runtime_bytes,
        decoder_banks=tuple(recipe.layout.nbytes for recipe in blueprint.blocks),
        head_bytes=blueprint.head.layout.nbytes,
        vision_banks=tuple(recipe.layout.nbytes for recipe in vision.recipes) if vision else (),
        kv_cache_bytes=cache_bytes(text, context, target.cache_dtype),
        load_bytes=PACK_WORKSPACE_BYTES if any(recipe.to_pack for recipe in blueprint.blocks) else 0,
        vision_bytes=_vision_bytes(vision, target, context) if vision else 0,
        decode_bytes=_step_bytes(text, target, 1, context),
        paces=tuple(paces),
    )


def _step_bytes(text: TextConfig, target: Target, rows: int, context: int) -> int:
    size = target.dtype.itemsize
    keys = min(context, max(RUN_KEYS, *((layer.window or 0) + rows for layer in text.layers)))
    mlp = rows * (2 * text.width * size + text.mlp_width * (2 * size + 2))
    attention = rows * (text.width * size + 24 * text.heads * text.head_size + 5 * keys)
    attention += 16 * keys * text.kv_heads * text.head_size
    return max(mlp, attention, 16 * rows * text.width, 40 * text.vocabulary) + workspace_bytes(
        target.where, target.dtype
    )


def _vision_bytes(vision: Vision, target: Target, context: int) -> int:
    c, size = vision.config, target.dtype.itemsize
    tokens = min(vision.processor.max_tokens, context)
    patches = tokens * c.merge**2
    span = patches if isinstance(c, GlimmerVisionConfig) else c.table_side**2
    chunk = min(CHUNK_ROWS, span) * (2 * c.mlp_width * size + 24 * c.width)
    return (patches + 2 * span) * c.width * size + chunk + workspace_bytes(target.where, target.dtype)
