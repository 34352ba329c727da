"""SmolVLM takes an image as a grid of square tiles, followed by the whole of it squeezed into one more."""

from math import ceil, isqrt

import torch
from torch import Tensor

from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.errors import InputError
from glimmer_local.media.picture import Picture
from glimmer_local.media.pixels import PixelRules

FENCE = "<fake_token_around_image>"
MAX_EDGE = 4096  # the reference's


class TiledImages:
    placeholder = "<image>"

    def __init__(self, settings: ConfigReader, tile_tokens: int, max_tokens: int | None) -> None:
        self._rules, self._tile_tokens = PixelRules.read(settings), tile_tokens
        self._tile = settings.section("max_image_size").integer("longest_edge")
        self._edge = settings.section("size").integer("longest_edge", most=MAX_EDGE)
        self._splits = settings.choice("do_image_splitting", (True, False), True)
        if max_tokens is not None:
            if max_tokens < tile_tokens:
                raise InputError(f"--image-max-tokens must be {tile_tokens} or more for this model, which is one tile.")
            # Shrink until a square image's tiles and its overview fit.
            self._edge = min(self._edge, max(1, isqrt(max_tokens // tile_tokens - 1)) * self._tile)
        side = ceil(self._edge / self._tile) if self._splits else 1
        self.max_tokens = (side**2 + (side > 1)) * tile_tokens
        self.token_pixels = self._tile**2 // tile_tokens

    def tokens(self, picture: Picture) -> int:
        rows, columns = self._grid(picture)
        return (rows * columns + (rows * columns > 1)) * self._tile_tokens

    def expansion(self, picture: Picture) -> str:
        rows, columns = self._grid(picture)
        run = self.placeholder * self._tile_tokens
        overview = f"{FENCE}<global-img>{run}{FENCE}"
        if rows * columns == 1:
            return overview
        lines = ("".join(f"{FENCE}<row_{r + 1}_col_{c + 1}>{run}" for c in range(columns)) for r in range(rows))
        return "\n".join([*lines, "", overview])

    def pixels(self, picture: Picture) -> Tensor:
        rules, tile, (rows, columns) = self._rules, self._tile, self._grid(picture)
        image = rules.resize(rules.decode(picture, *self._fitted(picture)), rows * tile, columns * tile)
        frames = [square for band in image.split(tile) for square in band.split(tile, dim=1)]
        if len(frames) > 1:
            frames.append(rules.resize(image, tile, tile))
        return rules.normalize(torch.stack(frames))

    def pixels_bytes(self, picture: Picture) -> int:
        rows, columns = self._grid(picture)
        return self._rules.decode_bytes(picture, (rows + 1) * self._tile, max(columns * self._tile, self._edge))

    def _fitted(self, picture: Picture) -> tuple[int, int]:
        """The longer side at the set length, and the shorter made even."""
        height, width = _with_longer_side(picture.height, picture.width, self._edge)
        if picture.width >= picture.height:
            return max(1, height + height % 2), width
        return height, max(1, width + width % 2)

    def _grid(self, picture: Picture) -> tuple[int, int]:
        if not self._splits:
            return 1, 1
        height, width = self._fitted(picture)
        height, width = _with_longer_side(height, width, ceil(max(height, width) / self._tile) * self._tile)
        return max(1, ceil(height / self._tile)), max(1, ceil(width / self._tile))


def _with_longer_side(height: int, width: int, side: int) -> tuple[int, int]:
    aspect = width / height
    return (int(side / aspect), side) if width >= height else (side, int(side * aspect))
