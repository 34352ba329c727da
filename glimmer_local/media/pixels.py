"""Resizing and normalizing, to the same values as the reference processors."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.media.picture import Picture

FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's numbers, which processor configs use


@dataclass(frozen=True)
class PixelRules:
    resample: int
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def read(cls, settings: ConfigReader) -> "PixelRules":
        for step in ("do_resize", "do_rescale", "do_normalize"):
            settings.choice(step, [True], True)
        return cls(
            resample=settings.choice("resample", FILTERS, 1),
            scale=settings.number("rescale_factor", 1 / 255),
            mean=tuple(settings.items("image_mean", 3, [0.5] * 3)),
            std=tuple(settings.items("image_std", 3, [0.5] * 3)),
        )

    def decode(self, picture: Picture, height: int, width: int) -> Tensor:
        """uint8 [height, width, 3]. A resize is a pass along rows and then one along columns, so strips do no harm."""
        narrowed, top = torch.empty(picture.decoded_size[0], width, 3, dtype=torch.uint8), 0
        for strip in picture.strips():
            narrowed[top : top + len(strip)] = self.resize(torch.from_numpy(strip), len(strip), width)
            top += len(strip)
        return self.resize(narrowed, height, width)

    def decode_bytes(self, picture: Picture, height: int, width: int) -> int:
        """The most that it takes to make a picture's normalized pixels at this size."""
        return max(picture.decode_bytes + 3 * picture.decoded_size[0] * width, 18 * height * width)

    def resize(self, image: Tensor, height: int, width: int) -> Tensor:
        if image.shape[:2] == (height, width):
            return image
        try:
            planes = F.interpolate(
                image[None].permute(0, 3, 1, 2), (height, width), mode=FILTERS[self.resample], antialias=True
            )
        except (ValueError, NotImplementedError):  # torch 2.11 has no Lanczos. Pillow's is at most one level away.
            return torch.from_numpy(np.array(Image.fromarray(image.numpy()).resize((width, height), self.resample)))
        return planes[0].permute(1, 2, 0)

    def normalize(self, frames: Tensor) -> Tensor:
        """uint8 [frames, height, width, 3] -> float32 [frames, 3, height, width]."""
        values = frames.float().mul_(self.scale).sub_(torch.tensor(self.mean)).div_(torch.tensor(self.std))
        return values.permute(0, 3, 1, 2)
