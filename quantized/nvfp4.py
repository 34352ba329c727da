"""NVFP4 as compressed-tensors stores it: 4-bit floats, an 8-bit scale per 16 of them, and one divisor.

value = E2M1(code) * weight_scale / weight_global_scale
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from quantized.matrix import PACK_TILE_VALUES, Stored, row_tiles

GROUP = 16
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a code's low three bits; bit 3 is the sign
VALUES = MAGNITUDES + tuple(-magnitude for magnitude in MAGNITUDES)
LARGEST_SCALE = 448.0  # of E4M3


@dataclass(frozen=True)
class NVFP4:
    weight_packed: Tensor  # uint8 [rows, columns / 2]; the even column is the low nibble
    weight_scale: Tensor  # E4M3 [rows, columns / 16]; never negative, which the kernels rely on
    weight_global_scale: Tensor  # float32 [1]

    @staticmethod
    def storage(rows: int, columns: int) -> dict[str, Stored]:
        if columns % GROUP:
            raise ValueError(f"NVFP4 needs a multiple of {GROUP} columns, not {columns}")
        return {
            "weight_packed": Stored((torch.uint8,), (rows, columns // 2)),
            "weight_scale": Stored((torch.float8_e4m3fn,), (rows, columns // GROUP)),
            "weight_global_scale": Stored((torch.float32,), (1,)),
        }

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight_packed.shape[0], self.weight_packed.shape[1] * 2

    def expand(self, rows: slice) -> Tensor:
        packed = self.weight_packed[rows]
        values = torch.tensor(VALUES, device=packed.device)
        pairs = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)  # byte -> (low, high)
        groups = pairs.index_select(0, packed.flatten().int()).view(len(packed), -1, GROUP)
        scales = self.weight_scale[rows].float() / self.weight_global_scale
        return groups.mul_(scales[..., None]).flatten(1)

    def pack(self, read: Callable[[slice], Tensor]) -> None:
        """Reads the source twice, since the divisor depends on its largest value."""
        tiles = list(row_tiles(*self.shape, PACK_TILE_VALUES))
        device = self.weight_packed.device
        largest = torch.stack([read(tile).to(device).abs().max() for tile in tiles]).max().float()
        if not largest.isfinite():
            raise ValueError("it holds values that are not finite")
        divisor = LARGEST_SCALE * MAGNITUDES[-1] / largest.clamp(min=1e-30)
        self.weight_global_scale.copy_(divisor)
        for tile in tiles:
            groups = read(tile).to(device).float().unflatten(1, (-1, GROUP))
            scales = groups.abs().amax(-1) / MAGNITUDES[-1] * divisor
            scales = scales.clamp(max=LARGEST_SCALE).to(torch.float8_e4m3fn)
            steps = (scales.float() / divisor).clamp(min=torch.finfo(torch.float32).tiny)
            codes = _nearest_codes(groups / steps[..., None]).flatten(1)
            self.weight_packed[tile] = codes[:, 0::2] | (codes[:, 1::2] << 4)
            self.weight_scale[tile] = scales


def _nearest_codes(values: Tensor) -> Tensor:
    """E2M1 codes, ties going to the even code as in IEEE rounding."""
    magnitudes = values.abs()
    codes = (values < 0).to(torch.uint8) << 3
    for below, (low, high) in enumerate(pairwise(MAGNITUDES)):
        midpoint = (low + high) / 2
        codes += magnitudes >= midpoint if below % 2 else magnitudes > midpoint
    return codes
