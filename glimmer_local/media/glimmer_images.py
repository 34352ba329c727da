"""Muse Glimmer takes an image whole, at the grid of tokens that best keeps its shape."""

from itertools import product
from math import ceil, floor

from torch import Tensor

from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.media.picture import Picture
from glimmer_local.media.pixels import PixelRules


class GlimmerImages:
    placeholder = "<|patch|>"

    def __init__(self, settings: ConfigReader, max_tokens: int | None) -> None:
        self._rules = PixelRules.read(settings)
        self._token_side = settings.integer("patch_size") * settings.integer("merge_size")  # in pixels
        self.max_tokens = max_tokens or settings.integer("max_image_tokens")
        self.token_pixels = self._token_side**2

    def tokens(self, picture: Picture) -> int:
        rows, columns = self._grid(picture)
        return rows * columns

    def expansion(self, picture: Picture) -> str:
        """The text that takes the place of the image's one placeholder in the prompt."""
        return f"<|image_start|>{self.placeholder * self.tokens(picture)}<|image_end|>"

    def pixels(self, picture: Picture) -> Tensor:
        """float32 [1, 3, height, width]."""
        height, width = self._resized_size(picture)
        image = self._rules.decode(picture, height, width)
        return self._rules.normalize(image[None])

    def pixels_bytes(self, picture: Picture) -> int:
        """The most memory that `pixels` takes."""
        height, width = self._resized_size(picture)
        return self._rules.decode_bytes(picture, height, width)

    def _resized_size(self, picture: Picture) -> tuple[int, int]:
        rows, columns = self._grid(picture)
        return rows * self._token_side, columns * self._token_side

    def _grid(self, picture: Picture) -> tuple[int, int]:
        return token_grid(picture.height, picture.width, self._token_side, self.max_tokens)


def token_grid(height: int, width: int, token_side: int, max_tokens: int) -> tuple[int, int]:
    """The rows and columns of tokens, `max_tokens` at most in all, that are nearest to an image's size and shape."""
    rows = height / token_side
    columns = width / token_side
    if rows * columns > max_tokens:
        aspect = columns / rows
        rows = (max_tokens / aspect) ** 0.5
        columns = rows * aspect
    # Ties are common (any square image has one), and transformers breaks them by the order of just this set.
    nearby = set(product((floor(rows), ceil(rows)), (floor(columns), ceil(columns))))
    grids = [grid for grid in nearby if 0 < grid[0] * grid[1] <= max_tokens]
    if not grids:  # The image is a sliver, for which transformers would exceed the cap.
        return (1, max_tokens) if columns > rows else (max_tokens, 1)
    return min(grids, key=lambda grid: abs(grid[0] / grid[1] - height / width))
