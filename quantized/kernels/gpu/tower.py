"""The parts of a vision block that lie between its products. Each adds the bias of the product before it."""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from quantized.kernels.fused import Launch
from quantized.kernels.gpu import fused
from quantized.kernels.gpu.fused import load_vector, own_rows


@triton.jit(do_not_specialize=["rows"])
def add_and_layer_norm(
    x: tl.tensor, branch: tl.tensor, branch_bias: tl.tensor, out: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    eps: float, rows: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    at, inside = own_rows(rows, WIDTH, BLOCK, ROWS)
    state = tl.load(x + at, mask=inside, other=0).to(tl.float32)
    if branch is not None:
        state += tl.load(branch + at, mask=inside, other=0).to(tl.float32) + load_vector(branch_bias, WIDTH, BLOCK)
        tl.store(x + at, state, mask=inside)
    if out is not None:
        centred = tl.where(inside, state - tl.sum(state, 1, keep_dims=True) / WIDTH, 0)
        normed = centred * tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / WIDTH + eps)
        tl.store(out + at, normed * load_vector(weight, WIDTH, BLOCK) + load_vector(bias, WIDTH, BLOCK), mask=inside)


@triton.jit
def activate(
    x: tl.tensor, bias: tl.tensor, count: int, WIDTH: tl.constexpr, GELU: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, mask=at < count, other=0).to(tl.float32) + tl.load(bias + at % WIDTH).to(tl.float32)
    if GELU == "none":
        value *= 0.5 + 0.5 * tl.erf(value * 0.5**0.5)
    elif GELU == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), and the factor is 2 * sqrt(2 / pi)
        value *= tl.sigmoid(1.5957691216057308 * (value + 0.044715 * value * value * value))
    tl.store(x + at, value, mask=at < count)


@triton.jit
def rotate_pairs(
    x: tl.tensor, bias: tl.tensor, cos: tl.tensor, sin: tl.tensor, pairs: int, HEADS: tl.constexpr, HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A pair is two channels that turn together. Interleaved ones stay so, which a query's scores cannot tell."""
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = pair < pairs
    vector = pair // HALF
    channel = pair % HALF
    if INTERLEAVED:
        first_at = x + 2 * pair
        second_at = first_at + 1
    else:
        first_at = x + vector * 2 * HALF + channel
        second_at = first_at + HALF
    bias += vector % HEADS * 2 * HALF + channel
    first = tl.load(first_at, mask=inside, other=0).to(tl.float32) + tl.load(bias).to(tl.float32)
    second = tl.load(second_at, mask=inside, other=0).to(tl.float32) + tl.load(bias + HALF).to(tl.float32)
    angle = vector // HEADS * 2 * HALF + HALF + channel  # in the second half, where the sine has its own sign
    cosine = tl.load(cos + angle, mask=inside, other=0)
    sine = tl.load(sin + angle, mask=inside, other=0)
    tl.store(first_at, first * cosine - second * sine, mask=inside)
    tl.store(second_at, second * cosine + first * sine, mask=inside)


def add_layer_norm(
    x: Tensor, branch: tuple[Tensor, Tensor] | None, norm: tuple[Tensor, Tensor, float] | None, out: Tensor | None
) -> Launch:
    """x += a branch and its bias, and then out = the norm (weight, bias, eps) of x. Either part may be left out."""
    grid, constants = fused.row_tiling(x)
    branch_arguments = branch or (None, None)
    norm_arguments = norm or (None, None, 0.0)
    return partial(add_and_layer_norm[grid], x, *branch_arguments, out, *norm_arguments, len(x), **constants)


def add_bias(x: Tensor, bias: Tensor, gelu: str | None = None) -> Launch:
    """In place. `gelu` is torch's name for the approximation, or None for no activation."""
    block = fused.PROGRAM_VALUES
    programs = triton.cdiv(x.numel(), block)
    return partial(activate[(programs,)], x, bias, x.numel(), WIDTH=x.shape[1], GELU=gelu, BLOCK=block)


def rope(x: Tensor, bias: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Launch:
    """In place, on x [rows, heads * size]. The cosines and signed sines are [rows, 1, size]."""
    size = cos.shape[-1]
    block = fused.PROGRAM_VALUES // 2
    pairs = x.numel() // 2
    return partial(
        rotate_pairs[(triton.cdiv(pairs, block),)], x, bias, cos, sin, pairs, HEADS=x.shape[1] // size, HALF=size // 2,
        INTERLEAVED=interleaved, BLOCK=block,
    )  # fmt: skip
