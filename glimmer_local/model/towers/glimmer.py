"""Muse Glimmer's vision tower and adapter: one image at its own aspect ratio, mostly attended in windows."""

from collections.abc import Generator, Iterator
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from glimmer_local.events import Progress
from glimmer_local.model.config import GlimmerVisionConfig
from glimmer_local.model.layers import Rotation, chunks, frequencies
from glimmer_local.model.towers.vit import Advance, Block, by_chunks, layer_norm, merged, norm_tensors, patches
from glimmer_local.model.weights import Unit, Weights

TABLE = "patch_embedder.position_embedding_table.weight"


class GlimmerTower:
    def __init__(self, config: GlimmerVisionConfig) -> None:
        self.config = config
        self.block = Block(config, norms=("norm1", "norm2"), attention="attn", output="proj")

    def units(self) -> list[Unit]:
        """The adapter's three matrices are a unit each, so that none outgrows a block's slot."""
        c = self.config
        embedding = {"patch_embedder.patch_embedding": (c.width, c.time_slots * 3 * c.patch_size**2)}
        fc1 = {"vision_adapter.fc1": (c.adapter_width, c.merge**2 * c.width)}
        return [
            Unit("model.vision_tower.", embedding, {TABLE: (c.table_side**2, c.width), **norm_tensors(c, "ln_pre")}),
            *(self.block.unit(f"model.vision_tower.layers.{layer}.") for layer in range(len(c.windowed))),
            Unit("model.", fc1, norm_tensors(c, "vision_tower.ln_post")),
            Unit("model.", {"vision_adapter.fc2": (c.adapter_width, c.adapter_width)}),
            Unit("model.", {"vision_projection": (c.out_width, c.adapter_width)}),
        ]

    def encode(
        self, units: Iterator[Weights], pixels: Tensor, like: Tensor, advance: Advance
    ) -> Generator[Progress, None, Tensor]:
        c = self.config
        # [images, rows, columns, time slots, 3, size, size]. A video's pairs are images that do not see each other.
        grid = patches(pixels if pixels.ndim == 5 else pixels[:, None], c.patch_size).movedim(1, 3)
        images, height, width = grid.shape[:3]
        # Patches are kept window by window, so that each window is a run of rows.
        numbers = torch.arange(images * height * width).view(images, height, width)
        bands = (band for image in numbers for band in image.split(c.table_side))
        windows = [window.flatten() for band in bands for window in band.split(c.table_side, 1)]
        order = torch.cat(windows)
        window_spans = [slice(*ends) for ends in pairwise(accumulate(map(len, windows), initial=0))]
        image_spans = list(chunks(0, len(order), height * width))
        rates = frequencies(c.width // c.heads // 4, c.rope_theta)
        coordinates = torch.stack([order % width, order // width % height], dim=1) + 1  # x before y, counted from 1
        rotation = Rotation.by((coordinates[..., None] * rates).flatten(1).to(like.device))

        embedder = next(units)
        x = by_chunks(lambda rows: self._embed(embedder, grid, order[rows], like), len(order), c.width, like)
        for done, windowed in enumerate(c.windowed, start=1):
            advance(next(units), x, window_spans if windowed else image_spans, rotation)
            yield Progress("vision", done, len(c.windowed))
        x = self._merge(next(units), x, merged(order.argsort().view_as(numbers), c.merge).to(like.device))
        x = self._adapt(next(units), x)
        projection = next(units)
        return by_chunks(lambda rows: projection.linear("vision_projection", x[rows]), len(x), c.out_width, like)

    def _embed(self, w: Weights, grid: Tensor, numbers: Tensor, like: Tensor) -> Tensor:
        c = self.config
        height, width = grid.shape[1:3]
        image, numbers = numbers // (height * width), numbers % (height * width)
        slots = grid[image, numbers // width, numbers % width].to(like).expand(-1, c.time_slots, -1, -1, -1)
        x = w.linear("patch_embedder.patch_embedding", slots.flatten(1))  # a still fills every slot
        # The model was trained with the table resampled to `width` rows of `height`, and then read in patch order.
        # That is not a transposition. Samples are at pixel centres, and see zeros beyond the table's edge.
        centres = torch.stack([(numbers % height + 0.5) / height, (numbers // height + 0.5) / width], dim=1)
        table = w.tensors[TABLE].float().T.reshape(1, c.width, c.table_side, c.table_side)
        x += F.grid_sample(table, (2 * centres - 1).to(like.device)[None, None], align_corners=False)[0, :, 0].T
        return layer_norm(c, w, "ln_pre", x)

    def _merge(self, w: Weights, x: Tensor, squares: Tensor) -> Tensor:
        """Pixel shuffle, which puts the channel outermost, and the adapter's first layer."""
        c = self.config

        def tokens(rows: slice) -> Tensor:
            shuffled = layer_norm(c, w, "vision_tower.ln_post", x[squares[rows]]).mT.flatten(1)
            return F.gelu(w.linear("vision_adapter.fc1", shuffled), approximate=c.adapter_gelu)

        return by_chunks(tokens, len(squares), c.adapter_width, x)

    def _adapt(self, w: Weights, x: Tensor) -> Tensor:
        def tokens(rows: slice) -> Tensor:
            return F.gelu(w.linear("vision_adapter.fc2", x[rows]), approximate=self.config.adapter_gelu)

        return by_chunks(tokens, len(x), self.config.adapter_width, x)
