"""Numba kernels whose inner loops are written as LLVM vector code.

Much of the code here runs at compile time, and emits instructions. In it, `b` is always llvmlite's IR builder, `v` is
the instruction set's vector operations, and a `Value` is the result of an instruction that has been emitted.
"""
