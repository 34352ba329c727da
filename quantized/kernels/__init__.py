"""Kernels come three ways: a reference in plain PyTorch, Numba for CPUs, and CUDA or Triton for GPUs."""
