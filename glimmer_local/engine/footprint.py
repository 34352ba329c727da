"""How many bytes a model needs in each phase, from its shapes. The planner sees only these numbers.

The tests hold each formula against a count of live tensors at full size, and against the peak that the system reports.
"""

import torch

from glimmer_local.engine.blueprint import Blueprint, Vision
from glimmer_local.engine.target import Target
from glimmer_local.model.attention import RUN_KEYS
from glimmer_local.model.cache import cache_bytes
from glimmer_local.model.config import GlimmerVisionConfig, TextConfig
from glimmer_local.model.vit import CHUNK_ROWS
from glimmer_local.prompt import tokenizer
from glimmer_local.prompt.picture import ORDINARY_DECODE_BYTES
from glimmer_local.units import MIB
from offload.heap import CAN_DISCARD
from offload.plan import SLOTS, Footprint, Pace
from quantized.kernels.select import workspace_bytes
from quantized.matrix import PACK_WORKSPACE_BYTES

CHUNKS = {"cuda": (1024, 512, 256, 128), "cpu": (256, 128, 64)}
SEGMENTS = {"cuda": (8192, 2048), "cpu": (8192, 2048, 512)}  # the shortest still hides a transfer
SAMPLING_BYTES = 56  # for each entry of the vocabulary: logits, their order, and probabilities in float64

CUDA_RUNTIME_BYTES = 768 * MIB  # the context, its kernels, cuBLAS's workspace and the allocator's rounding
# Python, torch, and Numba as it compiles. Merely importing a CUDA build of torch takes 280 MiB more than a CPU build.
CPU_RUNTIME_BYTES, CUDA_BUILD_BYTES, THREAD_BYTES = 570 * MIB, 280 * MIB, 4 * MIB
GROWTH_BYTES = 64 * MIB  # of those, what comes after warm-up: code that is first run later, and fragments


def runtime_allowance(blueprint: Blueprint, target: Target) -> int:
    if target.is_cuda:
        return CUDA_RUNTIME_BYTES
    libraries = CPU_RUNTIME_BYTES + CUDA_BUILD_BYTES * bool(torch.version.cuda or torch.version.hip)
    return libraries + THREAD_BYTES * torch.get_num_threads() + tokenizer.KEPT_BYTES * blueprint.vocabulary


def footprint(blueprint: Blueprint, target: Target, runtime_bytes: int, prefill_chunk: int | None) -> Footprint:
    text, vision, context = blueprint.decoder.config, blueprint.vision, blueprint.context
    on_cpu = not target.is_cuda  # the host's work then comes out of the same budget
    head_bytes, kv_cache_bytes = blueprint.head.layout.nbytes, cache_bytes(text, context, target.cache_dtype)
    packs = any(recipe.to_pack for recipe in (*blueprint.blocks, blueprint.head))
    # The tokenizer is parsed before the head and the cache are allocated, and so has their room.
    parsing = on_cpu * tokenizer.PARSING_BYTES * text.vocabulary - head_bytes - kv_cache_bytes

    def pace(chunk: int, segment: int) -> Pace:
        step = _step_bytes(text, target, min(chunk, context), context)
        segment = max(1, segment // chunk) * chunk
        held = min(segment, context) * text.width * target.dtype.itemsize
        return Pace(chunk, segment, max(step, on_cpu * tokenizer.encoding_bytes(5 * context) - held), held)

    chunks = [prefill_chunk] if prefill_chunk else CHUNKS[target.where.type]
    return Footprint(
        runtime_bytes=runtime_bytes,
        decoder_banks=tuple(recipe.layout.nbytes for recipe in blueprint.blocks),
        head_bytes=head_bytes,
        vision_banks=tuple(recipe.layout.nbytes for recipe in vision.recipes) if vision else (),
        kv_cache_bytes=kv_cache_bytes,
        load_bytes=max(PACK_WORKSPACE_BYTES * packs, parsing),
        vision_bytes=_vision_bytes(vision, target, context) if vision else 0,
        decode_bytes=_step_bytes(text, target, 1, context),
        resident_paces=tuple(pace(chunk, chunk) for chunk in chunks),
        streaming_paces=tuple(pace(chunk, segment) for chunk in chunks for segment in SEGMENTS[target.where.type]),
        table_bytes=blueprint.embedding.nbytes,
    )


def _step_bytes(text: TextConfig, target: Target, rows: int, context: int) -> int:
    """The largest stage of one block over `rows` rows, or else the head."""
    size, on_cpu = target.dtype.itemsize, not target.is_cuda
    workspace = workspace_bytes(target.where, target.dtype)
    normed = rows * text.width * size
    norm = normed + 3 * rows * text.width * 4  # in float32: the input, its square or product, and the output
    # A CPU's products round a copy of their input, or make their output in bfloat16 first.
    mlp = 2 * normed + rows * text.mlp_width * (2 * size + 2 * on_cpu) + workspace
    keys = min(context, max((layer.window + rows if layer.window else max(RUN_KEYS, rows)) for layer in text.layers))
    queries = rows * text.heads * text.head_size * (2 * size + 12)  # and the outputs of two runs, merged in float32
    mask, widened = rows * keys * (size + 1), 2 * keys * text.kv_heads * text.head_size * 2 * size
    attention = normed + queries + max(mask + widened, workspace)
    rotation = 2 * rows * text.head_size * 4
    return rotation + max(norm, mlp, attention, workspace + text.vocabulary * (SAMPLING_BYTES if on_cpu else 8))


def _vision_bytes(vision: Vision, target: Target, context: int) -> int:
    c, size = vision.config, target.dtype.itemsize
    tokens = min(vision.processor.max_tokens, context)
    patches = tokens * c.merge**2
    whole_image = isinstance(c, GlimmerVisionConfig)
    span = patches if whole_image else c.table_side**2
    rows = min(CHUNK_ROWS, span)
    # The image's state and one span's keys and values, and for a chunk: the MLP before and after its activation.
    block = (patches + 2 * span) * c.width * size + rows * (2 * c.mlp_width + 4 * c.width) * size
    adapter = tokens * c.out_width * size + max(
        patches * c.width * size if not whole_image else 0,
        (tokens * c.adapter_width * size) if isinstance(c, GlimmerVisionConfig) else 0,
    )
    merging = patches * c.width * size + 3 * min(CHUNK_ROWS, tokens) * c.merge**2 * c.width * size
    if isinstance(c, GlimmerVisionConfig):
        merging += tokens * c.adapter_width * size
    rotation = whole_image * patches * (c.width // c.heads) * 8
    tower = rotation + max(block, merging, adapter + min(CHUNK_ROWS, tokens) * c.out_width * (size + 2))
    tower += workspace_bytes(target.where, target.dtype)
    if target.is_cuda:
        return tower
    values = tokens * vision.processor.token_pixels * 3
    # A photograph is decoded while the slots are idle, and they lend it their pages.
    lent = CAN_DISCARD * SLOTS * max(recipe.layout.nbytes for recipe in vision.recipes)
    return max(tower + 4 * values, ORDINARY_DECODE_BYTES + 6 * values - lent)
