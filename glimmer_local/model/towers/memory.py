"""The peak memory of a tower, which works in three stages: its blocks, merging patches, and projecting tokens."""

import torch

from glimmer_local.model.config import VisionConfig
from glimmer_local.model.towers.fused_vit import fused_block_values
from glimmer_local.model.towers.vit import CHUNK_ROWS, block_values
from glimmer_local.model.weights import CPU_PRODUCT_BYTES_PER_VALUE

MERGING_COPIES = 3  # A chunk's patches are gathered, normed and shuffled.


def tower_bytes(
    config: VisionConfig, tokens: int, span: int, merged_width: int, dtype: torch.dtype, on_gpu: bool
) -> int:
    """`span` is the most patches that attend to each other, and `merged_width` is a token's width after merging."""
    patches = tokens * config.merge**2
    chunk_tokens = min(CHUNK_ROWS, tokens)
    state = patches * config.width
    merged = tokens * merged_width

    working = block_values(config, span)
    if on_gpu:  # where the plain block is still the fallback
        working = max(working, fused_block_values(config, patches, span))
    in_blocks = (state + working) * dtype.itemsize

    chunk_patches = chunk_tokens * config.merge**2 * config.width
    merging = (state + merged + MERGING_COPIES * chunk_patches) * dtype.itemsize

    features = tokens * config.out_width
    chunk_features = chunk_tokens * config.out_width
    projecting = (merged + features + chunk_features) * dtype.itemsize + chunk_features * CPU_PRODUCT_BYTES_PER_VALUE
    return max(in_blocks, merging, projecting)
