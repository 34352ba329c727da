"""Triton kernels, and bitsandbytes for its own format."""

TILE_VALUES = 1 << 24  # expanded at once for cuBLAS. It stands here so that planning needs no Triton.
