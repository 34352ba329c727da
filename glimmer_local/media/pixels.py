"""Resizing and normalizing, to the same values as the reference processors."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.media.picture import Picture

FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # Processor configs name these by Pillow's numbers.
CHANNELS = 3
# While frames are normalized, each pixel is held twice as uint8, resized and stacked, and once as float32.
NORMALIZE_BYTES_PER_PIXEL = CHANNELS * (2 * torch.uint8.itemsize + torch.float32.itemsize)


@dataclass(frozen=True)
class PixelRules:
    """A normalized value is (level * scale - mean) / std, with a mean and a std for each channel."""

    resample: int
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def read(cls, settings: ConfigReader) -> "PixelRules":
        for step in ("do_resize", "do_rescale", "do_normalize"):
            settings.choice(step, [True], True)
        return cls(
            resample=settings.choice("resample", FILTERS, int(Image.Resampling.LANCZOS)),
            scale=settings.number("rescale_factor", 1 / 255),
            mean=tuple(settings.items("image_mean", CHANNELS, [0.5] * CHANNELS)),
            std=tuple(settings.items("image_std", CHANNELS, [0.5] * CHANNELS)),
        )

    def decode(self, picture: Picture, height: int, width: int) -> Tensor:
        """Decodes and resizes a picture to uint8 [height, width, 3].

        A resize is a pass along the rows and then one along the columns, so doing the first by strips changes nothing.
        """
        decoded_height, _ = picture.decoded_size
        narrowed = torch.empty(decoded_height, width, CHANNELS, dtype=torch.uint8)
        top = 0
        for strip in picture.strips():
            narrowed[top : top + len(strip)] = self.resize(torch.from_numpy(strip), len(strip), width)
            top += len(strip)
        return self.resize(narrowed, height, width)

    def decode_bytes(self, picture: Picture, height: int, width: int) -> int:
        """The most memory that it takes to decode a picture at this size and then normalize it."""
        decoded_height, _ = picture.decoded_size
        narrowed_bytes = decoded_height * width * CHANNELS
        return max(picture.decode_bytes + narrowed_bytes, NORMALIZE_BYTES_PER_PIXEL * height * width)

    def resize(self, image: Tensor, height: int, width: int) -> Tensor:
        """uint8 [any, any, 3] -> uint8 [height, width, 3]."""
        if image.shape[:2] == (height, width):
            return image
        planes = image[None].permute(0, 3, 1, 2)
        try:
            planes = F.interpolate(planes, (height, width), mode=FILTERS[self.resample], antialias=True)
        except (ValueError, NotImplementedError):  # torch 2.11 has no Lanczos. Pillow's is at most one level away.
            resized = Image.fromarray(image.numpy()).resize((width, height), self.resample)
            return torch.from_numpy(np.array(resized))
        return planes[0].permute(1, 2, 0)

    def normalize(self, frames: Tensor) -> Tensor:
        """uint8 [frames, height, width, 3] -> float32 [frames, 3, height, width]."""
        values = frames.float().mul_(self.scale).sub_(torch.tensor(self.mean)).div_(torch.tensor(self.std))
        return values.permute(0, 3, 1, 2)
