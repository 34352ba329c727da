"""Numba kernels whose inner loops are written as LLVM vector code."""
