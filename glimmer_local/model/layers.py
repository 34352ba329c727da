"""What the decoder, the drafter and the towers share. Norms and rotations work in float32, whatever the dtype."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from glimmer_local.model.weights import Weights


def chunks(start: int, stop: int, rows: int) -> Iterator[slice]:
    for first in range(start, stop, rows):
        yield slice(first, min(first + rows, stop))


def rms_norm(x: Tensor, eps: float, weight: Tensor | None = None) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], None if weight is None else weight.float(), eps).to(x.dtype)


def swiglu(w: Weights, x: Tensor) -> Tensor:
    hidden = F.silu(w.linear("mlp.gate_proj", x), inplace=True).mul_(w.linear("mlp.up_proj", x))
    return w.linear("mlp.down_proj", hidden)


def frequencies(count: int, theta: float) -> Tensor:
    """Rounded as transformers rounds them: at position 100,000, the last bit is a hundredth of a radian."""
    return 1.0 / theta ** (torch.arange(0, 2 * count, 2, dtype=torch.float32) / (2 * count))


@dataclass(frozen=True)
class Rotation:
    """Rotary position embedding. Channel i turns together with channel i + size / 2."""

    cos: Tensor  # [rows, 1, size]
    sin: Tensor  # likewise, and negated in its first half

    @classmethod
    def by(cls, angles: Tensor) -> "Rotation":
        """From angles [rows, size / 2]."""
        cos, sin = angles.cos()[:, None], angles.sin()[:, None]
        return cls(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))

    @classmethod
    def at(cls, start: int, rows: int, size: int, theta: float, device: torch.device) -> "Rotation":
        positions = torch.arange(start, start + rows, dtype=torch.float32)
        return cls.by((positions[:, None] * frequencies(size // 2, theta)).to(device, non_blocking=True))

    def stacked(self) -> Tensor:
        """[rows, 2, size], as the fused kernels take it."""
        return torch.cat([self.cos, self.sin], 1)

    def __getitem__(self, rows: slice) -> "Rotation":
        return Rotation(self.cos[rows], self.sin[rows])

    def __call__(self, x: Tensor) -> Tensor:
        """x [rows, heads, size]."""
        return (x * self.cos).addcmul_(x.roll(x.shape[-1] // 2, -1), self.sin).to(x.dtype)
