"""Scalar helpers that LLVM vectorizes in the loops that use them. Numba has no 16-bit floats, so those are int16."""

from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor

# All of fastmath but its assumption that nothing is NaN: damaged weights must show.
FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}
# Numba pastes an `inlined` function into each caller, where its loops are optimized with the caller's constants.
# A `helper` is compiled once and LLVM inlines the result, which is much quicker.
inlined = njit(nogil=True, fastmath=FAST_MATH, error_model="numpy", inline="always")
helper = njit(nogil=True, fastmath=FAST_MATH, error_model="numpy", forceinline=True, no_cfunc_wrapper=True)

FLOAT32, BFLOAT16, FLOAT16 = range(3)
KINDS = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16}

# The fields of a float32, as an int32.
SIGN = -(2**31)
MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000
MANTISSA_BITS = 23
EXPONENT_BIAS = 127

# The fields of a float16. Shifted into a float32's places, its bits mean its value over HALF_FACTOR.
HALF_SIGN = 0x8000
HALF_INFINITY = 0x7C00
HALF_NAN = 0x7E00
HALF_SHIFT = 13
HALF_FIELDS = SIGN | (0x7FFF << HALF_SHIFT)
HALF_FACTOR = 2.0**112

# Adding this to a float32 rounds it to the nearest integer, and leaves that in the low bits.
ROUNDER = 1.5 * 2**MANTISSA_BITS
ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))
LEAST_SCALE = 1e-36  # is added to a quantization scale, so that a run of zeros has one with a finite inverse

EXP_LIMIT = 80  # beyond it, what is made from an exponential could be subnormal, which is slow
LOG2_E = 1.442695041
LN_2 = 0.693147181


@helper
def exp(x: Any) -> Any:
    """Good to 2e-7, with x clamped to EXP_LIMIT. It is a power of two times a Taylor series of the remainder."""
    if x < -EXP_LIMIT:
        x = np.float32(-EXP_LIMIT)
    elif x > EXP_LIMIT:
        x = np.float32(EXP_LIMIT)
    power = np.floor(x * np.float32(LOG2_E) + np.float32(0.5))
    remainder = x - power * np.float32(LN_2)
    series = np.float32(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * remainder + np.float32(coefficient)
    return series * np.int32((np.int32(power) + EXPONENT_BIAS) << MANTISSA_BITS).view(np.float32)


@helper
def from_half(bits: Any) -> Any:
    moved = np.int32((np.int32(bits) << HALF_SHIFT) & HALF_FIELDS)
    if (bits & HALF_INFINITY) == HALF_INFINITY:  # or NaN
        moved = np.int32(moved | INFINITY)
    return np.int32(moved).view(np.float32) * np.float32(HALF_FACTOR)


@helper
def to_half(x: Any) -> Any:
    """To the nearest, with ties going to the even."""
    bits = np.float32(x * np.float32(1 / HALF_FACTOR)).view(np.int32)
    magnitude: Any = bits & MAGNITUDE
    almost_half = (1 << (HALF_SHIFT - 1)) - 1
    odd = (magnitude >> HALF_SHIFT) & 1
    rounded = (magnitude + almost_half + odd) >> HALF_SHIFT
    if rounded > HALF_INFINITY:
        rounded = HALF_INFINITY
    if magnitude > INFINITY:
        rounded = HALF_NAN
    return np.int16(rounded | ((bits >> 16) & HALF_SIGN))


@helper
def float_at(bits: Any, kind: int, index: int) -> Any:
    """One of the floats that `as_bits` gives, as a float32."""
    if kind == FLOAT32:
        low = np.uint16(bits[2 * index])
        return np.int32((bits[2 * index + 1] << 16) | low).view(np.float32)
    if kind == BFLOAT16:
        return np.int32(bits[index] << 16).view(np.float32)
    return from_half(bits[index])


@helper
def widened(bits: Any, kind: int) -> Any:
    """All of the floats that `as_bits` gives, as a float32 array."""
    if kind == FLOAT32:
        return bits.view(np.float32)
    out = np.empty(len(bits), np.float32)
    for i in range(len(bits)):
        out[i] = np.int32(np.int32(bits[i]) << 16).view(np.float32) if kind == BFLOAT16 else from_half(bits[i])
    return out


def as_bits(floats: Tensor) -> tuple[Tensor, int]:
    """Any floats as int16 and their kind, so that a kernel is compiled once. A view, since a slot's contents change."""
    return floats.view(-1).view(torch.int16), KINDS[floats.dtype]
