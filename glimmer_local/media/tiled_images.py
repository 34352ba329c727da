"""SmolVLM takes an image as a grid of square tiles, followed by an overview: all of it squeezed into one tile."""

from math import ceil, isqrt

import torch
from torch import Tensor

from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.errors import InputError
from glimmer_local.media.picture import Picture
from glimmer_local.media.pixels import PixelRules

TILE_SEPARATOR = "<fake_token_around_image>"
MAX_LONGEST_EDGE = 4096  # transformers has the same limit.


class TiledImages:
    placeholder = "<image>"

    def __init__(self, settings: ConfigReader, tile_tokens: int, max_tokens: int | None) -> None:
        self._rules = PixelRules.read(settings)
        self._tile_tokens = tile_tokens
        self._tile_side = settings.section("max_image_size").integer("longest_edge")
        self._longest_edge = settings.section("size").integer("longest_edge", most=MAX_LONGEST_EDGE)
        self._splits = settings.choice("do_image_splitting", (True, False), True)
        if max_tokens is not None:
            if max_tokens < tile_tokens:
                raise InputError(f"--image-max-tokens must be {tile_tokens} or more for this model, which is one tile.")
            # The edge shrinks until a square image's tiles and its overview fit.
            max_tiles = max_tokens // tile_tokens
            max_tiles_across = max(1, isqrt(max_tiles - 1))
            self._longest_edge = min(self._longest_edge, max_tiles_across * self._tile_side)
        tiles_across = ceil(self._longest_edge / self._tile_side) if self._splits else 1
        self.max_tokens = self._grid_tokens(tiles_across, tiles_across)
        self.token_pixels = self._tile_side**2 // tile_tokens

    def tokens(self, picture: Picture) -> int:
        rows, columns = self._grid(picture)
        return self._grid_tokens(rows, columns)

    def expansion(self, picture: Picture) -> str:
        """The text that takes the place of the image's one placeholder in the prompt."""
        rows, columns = self._grid(picture)
        placeholders = self.placeholder * self._tile_tokens
        overview = f"{TILE_SEPARATOR}<global-img>{placeholders}{TILE_SEPARATOR}"
        if rows * columns == 1:
            return overview
        text = ""
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                text += f"{TILE_SEPARATOR}<row_{row}_col_{column}>{placeholders}"
            text += "\n"
        return f"{text}\n{overview}"

    def pixels(self, picture: Picture) -> Tensor:
        """float32 [tiles, 3, side, side], row by row and with the overview last. transformers resizes twice too."""
        side = self._tile_side
        rows, columns = self._grid(picture)
        image = self._rules.decode(picture, *self._fitted_size(picture))
        image = self._rules.resize(image, rows * side, columns * side)
        tiles = [tile for band in image.split(side) for tile in band.split(side, dim=1)]
        if len(tiles) > 1:
            tiles.append(self._rules.resize(image, side, side))
        return self._rules.normalize(torch.stack(tiles))

    def pixels_bytes(self, picture: Picture) -> int:
        """The most memory that `pixels` takes. One more row of tiles is counted for the overview."""
        rows, columns = self._grid(picture)
        height = (rows + 1) * self._tile_side
        width = max(columns * self._tile_side, self._longest_edge)
        return self._rules.decode_bytes(picture, height, width)

    def _grid_tokens(self, rows: int, columns: int) -> int:
        tiles = rows * columns
        if tiles > 1:
            tiles += 1  # A single tile is its own overview.
        return tiles * self._tile_tokens

    def _fitted_size(self, picture: Picture) -> tuple[int, int]:
        """The height and width with the longer side at the set length, and the shorter one rounded up to even."""
        height, width = _scale_to_longer_side(picture.height, picture.width, self._longest_edge)
        if picture.width >= picture.height:
            return max(1, height + height % 2), width
        return height, max(1, width + width % 2)

    def _grid(self, picture: Picture) -> tuple[int, int]:
        """The rows and columns of tiles."""
        if not self._splits:
            return 1, 1
        side = self._tile_side
        height, width = self._fitted_size(picture)
        tiles_along_longer_side = ceil(max(height, width) / side)
        height, width = _scale_to_longer_side(height, width, tiles_along_longer_side * side)
        return max(1, ceil(height / side)), max(1, ceil(width / side))


def _scale_to_longer_side(height: int, width: int, longer_side: int) -> tuple[int, int]:
    aspect = width / height
    if width >= height:
        return int(longer_side / aspect), longer_side
    return longer_side, int(longer_side * aspect)
