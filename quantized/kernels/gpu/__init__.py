"""Triton kernels."""

TILE_VALUES = 1 << 24  # expanded at once for cuBLAS. It stands here so that planning needs no Triton.
