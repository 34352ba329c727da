"""Muse Glimmer's vision tower and adapter: one image at its own aspect ratio, mostly attended in windows."""

from collections.abc import Generator, Iterator
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from glimmer_local.events import Progress
from glimmer_local.model.config import GlimmerVisionConfig
from glimmer_local.model.layers import Rotation, chunks, frequencies
from glimmer_local.model.towers.memory import tower_bytes
from glimmer_local.model.towers.vit import (
    CHUNK_ROWS,
    COLOURS,
    Advance,
    Block,
    layer_norm,
    map_chunks,
    merge_squares,
    norm_shapes,
    split_patches,
)
from glimmer_local.model.weights import Unit, Weights

PATCH_EMBEDDING = "patch_embedder.patch_embedding"
POSITION_TABLE = "patch_embedder.position_embedding_table.weight"
FIRST_NORM = "ln_pre"
FINAL_NORM = "vision_tower.ln_post"


class GlimmerTower:
    def __init__(self, config: GlimmerVisionConfig) -> None:
        self.config = config
        self.block = Block(config, norms=("norm1", "norm2"), attention="attn", output="proj")

    def units(self) -> list[Unit]:
        """The adapter's three matrices are a unit each, so that none outgrows a block's slot."""
        config = self.config
        patch_values = config.time_slots * COLOURS * config.patch_size**2
        embedder = Unit(
            "model.vision_tower.",
            matrices={PATCH_EMBEDDING: (config.width, patch_values)},
            tensors={POSITION_TABLE: (config.table_side**2, config.width), **norm_shapes(config, FIRST_NORM)},
        )
        blocks = [self.block.unit(f"model.vision_tower.layers.{layer}.") for layer in range(len(config.windowed))]
        merger = Unit(
            "model.",
            matrices={"vision_adapter.fc1": (config.adapter_width, config.merge**2 * config.width)},
            tensors=norm_shapes(config, FINAL_NORM),
        )
        adapter = Unit("model.", {"vision_adapter.fc2": (config.adapter_width, config.adapter_width)})
        projection = Unit("model.", {"vision_projection": (config.out_width, config.adapter_width)})
        return [embedder, *blocks, merger, adapter, projection]

    def encode(
        self, units: Iterator[Weights], pixels: Tensor, like: Tensor, advance: Advance
    ) -> Generator[Progress, None, Tensor]:
        config = self.config
        is_video = pixels.ndim == 5
        if not is_video:
            pixels = pixels[:, None]
        # [images, rows, columns, time slots, 3, size, size]. A video's pairs are images that do not see each other.
        grid = split_patches(pixels, config.patch_size).movedim(1, 3)
        images, height, width = grid.shape[:3]
        numbers = torch.arange(images * height * width).view(images, height, width)
        order, window_spans = _order_by_window(numbers, config.table_side)
        image_spans = list(chunks(0, len(order), height * width))
        rotation = self._rotation(order, height, width, like.device)

        embedder = next(units)
        x = map_chunks(lambda rows: self._embed(embedder, grid, order[rows], like), len(order), config.width, like)
        for done, windowed in enumerate(config.windowed, start=1):
            advance(next(units), x, window_spans if windowed else image_spans, rotation)
            yield Progress("vision", done, len(config.windowed))
        row_of_patch = order.argsort().view_as(numbers)
        squares = _token_squares(row_of_patch, config.merge, config.video_pool if is_video else 1)
        x = self._merge(next(units), x, squares.to(like.device))
        x = self._adapt(next(units), x)
        return self._project(next(units), x)

    def encode_bytes(self, tokens: int, dtype: torch.dtype, on_gpu: bool) -> int:
        """Some blocks attend to the whole image, so its largest span is all of its patches."""
        config = self.config
        patches = tokens * config.merge**2
        rotation = Rotation.bytes_for(patches, config.head_size)
        return rotation + tower_bytes(config, tokens, patches, config.adapter_width, dtype, on_gpu)

    def _rotation(self, numbers: Tensor, height: int, width: int, device: torch.device) -> Rotation:
        """Half of a head's angles follow a patch's column, and the other half its row. Both are counted from 1."""
        columns = numbers % width
        rows = (numbers // width) % height
        coordinates = torch.stack([columns, rows], dim=1) + 1
        angles_per_axis = self.config.head_size // 4
        angles = coordinates[..., None] * frequencies(angles_per_axis, self.config.rope_theta)
        return Rotation.by(angles.flatten(1).to(device))

    def _embed(self, weights: Weights, grid: Tensor, numbers: Tensor, like: Tensor) -> Tensor:
        """The first block's input for the patches of these numbers."""
        config = self.config
        height, width = grid.shape[1:3]
        images = numbers // (height * width)
        in_image = numbers % (height * width)
        patches = grid[images, in_image // width, in_image % width].to(like)
        patches = patches.expand(-1, config.time_slots, -1, -1, -1)  # A still image fills every time slot.
        x = weights.linear(PATCH_EMBEDDING, patches.flatten(1))
        x += self._position_embeddings(weights, in_image, height, width, like.device)
        return layer_norm(config, weights, FIRST_NORM, x)

    def _position_embeddings(
        self, weights: Weights, numbers: Tensor, height: int, width: int, device: torch.device
    ) -> Tensor:
        """The table is resampled to a grid, and then read in patch order.

        Version 1 was trained with a grid of `width` rows of `height`, which is not a transposition. In 1.5 the grid is
        the image's own. Samples are at pixel centres, and see zeros beyond the table's edge.
        """
        config = self.config
        rows, columns = (height, width) if config.ij_positions else (width, height)
        across = (numbers % columns + 0.5) / columns
        down = (numbers // columns + 0.5) / rows
        points = 2 * torch.stack([across, down], dim=1) - 1  # `grid_sample` counts from -1 to 1.
        table = weights.tensors[POSITION_TABLE].float().T.reshape(1, config.width, config.table_side, config.table_side)
        samples = F.grid_sample(table, points.to(device)[None, None], align_corners=False)  # [1, width, 1, patches]
        return samples[0, :, 0].T

    def _merge(self, weights: Weights, x: Tensor, squares: Tensor) -> Tensor:
        """Pooling, the pixel shuffle, which puts the channel outermost, and the adapter's first layer."""
        config = self.config
        pooled_patches = squares.shape[2]

        def merge_chunk(rows: slice) -> Tensor:
            cells = layer_norm(config, weights, FINAL_NORM, x[squares[rows]])  # [tokens, cells, patches, width]
            if pooled_patches > 1:
                cells = cells.mean(2, keepdim=True, dtype=torch.float32).to(x.dtype)
            shuffled = cells.squeeze(2).mT.flatten(1)
            del cells
            return F.gelu(weights.linear("vision_adapter.fc1", shuffled), approximate=config.adapter_gelu)

        chunk_rows = max(1, CHUNK_ROWS // pooled_patches)  # so that a chunk gathers no more patches than an image's
        return map_chunks(merge_chunk, len(squares), config.adapter_width, x, chunk_rows)

    def _adapt(self, weights: Weights, x: Tensor) -> Tensor:
        def adapt_chunk(rows: slice) -> Tensor:
            return F.gelu(weights.linear("vision_adapter.fc2", x[rows]), approximate=self.config.adapter_gelu)

        return map_chunks(adapt_chunk, len(x), self.config.adapter_width, x)

    def _project(self, weights: Weights, x: Tensor) -> Tensor:
        return map_chunks(lambda rows: weights.linear("vision_projection", x[rows]), len(x), self.config.out_width, x)


def _token_squares(grid: Tensor, merge: int, pool: int) -> Tensor:
    """From a grid [images, rows, columns] of patch numbers, give each token's: [tokens, merge * merge, pool * pool].

    A token is a square of cells, and a cell is a square of patches that are averaged.
    """
    squares = merge_squares(grid, merge * pool).view(-1, merge, pool, merge, pool)
    return squares.transpose(2, 3).reshape(-1, merge**2, pool**2)


def _order_by_window(numbers: Tensor, side: int) -> tuple[Tensor, list[slice]]:
    """Order patch numbers [images, rows, columns] so that each window is a run of rows, and give those runs."""
    windows = []
    for image in numbers:
        for band in image.split(side):
            windows += [window.flatten() for window in band.split(side, dim=1)]
    edges = accumulate(map(len, windows), initial=0)
    return torch.cat(windows), [slice(start, stop) for start, stop in pairwise(edges)]
