"""How many bytes a model needs in each phase, from its shapes. The planner sees only these numbers.

The tests hold each formula against a count of live tensors at full size, and against the peak that the system reports.
"""

from collections.abc import Iterable

import torch

from glimmer_local.media.picture import ORDINARY_DECODE_BYTES
from glimmer_local.model.attention import RUN_KEYS
from glimmer_local.model.buffers import ActivationLayout
from glimmer_local.model.cache import SINK, TAIL, CacheLayout
from glimmer_local.model.config import GlimmerVisionConfig
from glimmer_local.model.drafter import OBSERVED_ROWS
from glimmer_local.model.fused_drafter import DrafterLayout
from glimmer_local.model.step import StepLayout
from glimmer_local.model.towers import fused_vit
from glimmer_local.model.towers.vit import CHUNK_ROWS
from glimmer_local.options import LoadOptions
from glimmer_local.planning.bank_spec import BankSpec, matrices_of
from glimmer_local.planning.model_spec import ModelSpec, Vision
from glimmer_local.planning.target import Target
from glimmer_local.prompt import tokenizer
from glimmer_local.units import MIB
from offload.cuda_meter import resident_threads
from offload.heap import CAN_DISCARD
from offload.plan import SLOTS, Footprint, PrefillSchedule
from quantized.formats.matrix import PACK_WORKSPACE_BYTES
from quantized.kernels import reference, select
from quantized.kernels.splits import MAX_ROWS, MAX_SPLITS
from quantized.kvarn import TILE

SAMPLER_BYTES_PER_LOGIT = 56  # the logits, their order, and the probabilities in float64

# With more rows in a chunk, a GPU expands each matrix once for more of them.
CHUNKS = {"cuda": (4096, 2048, 1024, 512, 256, 128), "cpu": (256, 128, 64)}
SEGMENTS = {"cuda": (8192, 2048), "cpu": (8192, 2048, 512)}  # the shortest still hides a transfer

# The context, its kernels, cuBLAS's workspace and the allocator's rounding. A context holds memory for each thread
# that its card can run at once, so a large card needs more: an H100, with 270,336, was measured to need 917 MiB.
CUDA_RUNTIME_BYTES = 768 * MIB
CUDA_FIXED_BYTES, CUDA_THREAD_BYTES = 448 * MIB, 2048
# Python, torch, and Numba as it compiles. Merely importing a CUDA build of torch takes 280 MiB more than a CPU build.
CPU_RUNTIME_BYTES, CUDA_BUILD_BYTES, THREAD_BYTES = 600 * MIB, 280 * MIB, 4 * MIB
FORMAT_BYTES = 25 * MIB  # to compile the kernels of each weight format after the third
# Of those, what comes after warm-up: code that is first run later, and the allocator's fragments.
GROWTH_BYTES = {"cuda": 128 * MIB, "cpu": 48 * MIB}


def step_layout(spec: ModelSpec, target: Target, options: LoadOptions) -> StepLayout:
    taps = spec.drafter.config.taps if spec.drafter else ()
    rows = MAX_ROWS if taps or options.draft == "ngram" else 1
    return StepLayout(spec.decoder.config, rows, taps, target.dtype, select.family(target.where) == "gpu")


def runtime_allowance(spec: ModelSpec, target: Target, options: LoadOptions) -> int:
    """It depends on the card's model and on nothing that is measured, so that `plan` and `chat` agree to the byte."""
    buffers = buffer_bytes(spec, target, options)
    if target.is_cuda:
        threads = resident_threads(target.where) if target.present else 0
        return buffers + max(CUDA_RUNTIME_BYTES, CUDA_FIXED_BYTES + CUDA_THREAD_BYTES * threads)
    libraries = CPU_RUNTIME_BYTES + CUDA_BUILD_BYTES * bool(torch.version.cuda or torch.version.hip)
    formats = {format for bank_spec in spec.bank_specs for format in bank_spec.formats.values()}
    libraries += FORMAT_BYTES * max(0, len(formats) - 3)
    return buffers + libraries + THREAD_BYTES * torch.get_num_threads() + tokenizer.KEPT_BYTES * spec.vocabulary


def buffer_bytes(spec: ModelSpec, target: Target, options: LoadOptions) -> int:
    """What the fused kernels keep allocated: the step's buffers, the drafter's, and the products' scratch."""
    step = step_layout(spec, target, options)
    nbytes = step.nbytes + select.scratch_bytes(target.where, target.dtype, matrices_of(spec.bank_specs))
    if spec.drafter and step.on_gpu:
        nbytes += DrafterLayout(spec.drafter.config, step.rows, target.dtype).nbytes
    return nbytes


def checkpoint_count(cache: CacheLayout, target: Target) -> int:
    """Four serve the system prompt, the last message, the prompt's end and one older turn. More, if they are cheap."""
    spare = (1024 if target.is_cuda else 64) * MIB
    return min(max(spare // cache.ring_bytes, 4), 12) if cache.ring_bytes else 0


def footprint(spec: ModelSpec, target: Target, runtime_bytes: int, options: LoadOptions) -> Footprint:
    text, vision, drafter, context = spec.decoder.config, spec.vision, spec.drafter, spec.context
    on_cpu = not target.is_cuda  # the host's work then comes out of the same budget
    head_bytes, cache = spec.head.layout.nbytes, spec.cache_layout(target.cache_dtype)
    checkpoint_bytes = checkpoint_count(cache, target) * cache.ring_bytes
    packs = any(bank_spec.to_pack for bank_spec in spec.bank_specs)
    # The tokenizer is parsed before the head and the cache are allocated, and so has their room.
    parsing = on_cpu * tokenizer.PARSING_BYTES * text.vocabulary - head_bytes - cache.nbytes
    workspace = _workspace_bytes([*spec.blocks, spec.head, *(drafter.bank_specs if drafter else ())], target)
    step_workspace = min(workspace, reference.WORKSPACE_BYTES)  # for a few rows, only a product's twin allocates

    def schedule(chunk: int, segment: int) -> PrefillSchedule:
        segment = max(1, segment // chunk) * chunk
        step = _step_bytes(cache, target, min(chunk, context), workspace)  # which a fused chunk may fall back on
        if target.is_cuda:
            step = max(step, _fused_chunk_bytes(cache, target, min(chunk, context)) + workspace)
        step += _tap_bytes(cache, target, segment)
        held = min(segment, context) * text.width * target.dtype.itemsize
        step += min(segment, context) * text.head_size * 8  # the segment's rotation
        return PrefillSchedule(chunk, segment, max(step, on_cpu * tokenizer.encoding_bytes(5 * context) - held), held)

    chunks = [options.prefill_chunk] if options.prefill_chunk else CHUNKS[target.where.type]
    return Footprint(
        runtime_bytes=runtime_bytes,
        decoder_banks=tuple(bank_spec.layout.nbytes for bank_spec in spec.blocks),
        head_bytes=head_bytes,
        vision_banks=tuple(bank_spec.layout.nbytes for bank_spec in vision.bank_specs) if vision else (),
        kv_cache_bytes=cache.nbytes - cache.drafter_bytes,
        drafter_bytes=cache.drafter_bytes + sum(bank_spec.layout.nbytes for bank_spec in drafter.bank_specs)
        if drafter
        else 0,
        load_bytes=max(PACK_WORKSPACE_BYTES if packs else MIB, parsing),
        vision_bytes=_vision_bytes(vision, target, context) if vision else 0,
        decode_bytes=_verify_bytes(cache, target, step_workspace)
        if drafter or options.draft == "ngram"
        else _step_bytes(cache, target, 1, step_workspace),
        resident_schedules=tuple(schedule(chunk, chunk) for chunk in chunks),
        streaming_schedules=tuple(
            schedule(chunk, segment) for chunk in chunks for segment in SEGMENTS[target.where.type]
        ),
        table_bytes=spec.embedding.table.nbytes,
        checkpoint_bytes=checkpoint_bytes * on_cpu,
        pageable_bytes=checkpoint_bytes * (not on_cpu),
    )


def _workspace_bytes(bank_specs: Iterable[BankSpec], target: Target) -> int:
    return select.workspace_bytes(target.where, target.dtype, matrices_of(bank_specs))


def _fused_chunk_bytes(cache: CacheLayout, target: Target, rows: int) -> int:
    """Its activations, and the larger ring that a long chunk works in."""
    text = cache.config
    window = max(SINK + TAIL, *(layer.window or 0 for layer in text.layers))
    ring = 2 * text.kv_heads * (window + rows) * text.head_size * cache.dtype.itemsize
    return ActivationLayout(text, rows, target.dtype, on_gpu=True).nbytes + ring


def _step_bytes(cache: CacheLayout, target: Target, rows: int, workspace: int) -> int:
    """The largest stage of one plain block over `rows` rows, or else the head."""
    text, size, on_cpu = cache.config, target.dtype.itemsize, not target.is_cuda
    normed = rows * text.width * size
    norm = normed + 3 * rows * text.width * 4  # in float32: the input, its square or product, and the output
    # A CPU's products round a copy of their input, or make their output in bfloat16 first.
    mlp = 2 * normed + rows * text.mlp_width * (2 * size + 2 * on_cpu) + workspace
    reads = [layer.window + rows if layer.window else max(RUN_KEYS, rows) for layer in text.layers]
    keys = min(cache.context, max(*reads, cache.packs * (SINK + TAIL + rows)))
    # The queries and two runs' outputs, merged in float32. For records, they are rotated there and back as well.
    queries = rows * text.heads * text.head_size * (2 * size + 12 + cache.packs * (2 * size + 4))
    # A run of keys and values, gathered and widened or else expanded; or the tiles that a chunk seals.
    run = (
        max(2 * keys * (2 * size + 2 * cache.packs), 28 * cache.packs * (rows + TILE)) * text.kv_heads * text.head_size
    )
    attention = normed + queries + max(rows * keys * (size + 1) + run, workspace)
    return max(norm, mlp, attention, workspace + text.vocabulary * SAMPLER_BYTES_PER_LOGIT)


def _tap_bytes(cache: CacheLayout, target: Target, rows: int) -> int:
    """The target's states for the rows that the drafter keeps. A CPU's product lays out a copy of some at a time."""
    if not (drafter := cache.drafter):
        return 0
    rows = min(rows, cache.drafter_rows)
    copied = min(rows, OBSERVED_ROWS) * (not target.is_cuda)
    return (rows + copied) * len(drafter.taps) * drafter.width * target.dtype.itemsize


def _verify_bytes(cache: CacheLayout, target: Target, workspace: int) -> int:
    """A pass over a block of drafts, with its logits and the splits of its attention, and the drafter's own pass."""
    text, size = cache.config, target.dtype.itemsize
    logits = MAX_ROWS * text.vocabulary * (4 + size)
    splits = cache.packs * MAX_SPLITS * MAX_ROWS * text.heads * text.head_size * 4
    own = 0
    if d := cache.drafter:
        own = (
            2 * (cache.drafter_rows + d.block) * d.kv_heads * d.head_size * 2 * size + 3 * d.block * d.mlp_width * size
        )
    return (
        _step_bytes(cache, target, MAX_ROWS, workspace) + _tap_bytes(cache, target, MAX_ROWS) + max(logits, splits, own)
    )


def _vision_bytes(vision: Vision, target: Target, context: int) -> int:
    c, size = vision.config, target.dtype.itemsize
    tokens = min(vision.processor.max_tokens, context)
    patches, token_rows = tokens * c.merge**2, min(CHUNK_ROWS, tokens)
    state = patches * c.width * size
    if isinstance(c, GlimmerVisionConfig):  # it attends to the whole image, with rope, and has an adapter
        span, rotation, adapted = patches, patches * (c.width // c.heads) * 8, tokens * c.adapter_width * size
    else:
        span, rotation, adapted = c.table_side**2, 0, state
    # A span's keys and values, and a chunk's MLP before and after its activation.
    block = state + 2 * span * c.width * size + min(CHUNK_ROWS, span) * (2 * c.mlp_width + 4 * c.width) * size
    if target.is_cuda:
        block = max(block, state + fused_vit.working_values(c, patches, span) * size)
    merging = state + adapted + 3 * token_rows * c.merge**2 * c.width * size
    projecting = adapted + tokens * c.out_width * size + token_rows * c.out_width * (size + 2)
    tower = rotation + max(block, merging, projecting) + _workspace_bytes(vision.bank_specs, target)
    if target.is_cuda:
        return tower
    values = tokens * vision.processor.token_pixels * 3
    # A photograph is decoded while the slots are idle, and they lend it their pages.
    lent = CAN_DISCARD * SLOTS * max(bank_spec.layout.nbytes for bank_spec in vision.bank_specs)
    return max(tower + 4 * values, ORDINARY_DECODE_BYTES + 6 * values - lent)
