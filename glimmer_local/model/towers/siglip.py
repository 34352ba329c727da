"""SmolVLM's vision tower and connector: square tiles, each attended on its own."""

from collections.abc import Generator, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from glimmer_local.events import Progress
from glimmer_local.model.config import VisionConfig
from glimmer_local.model.layers import chunks
from glimmer_local.model.towers.memory import tower_bytes
from glimmer_local.model.towers.vit import (
    COLOURS,
    Advance,
    Block,
    layer_norm,
    merge_squares,
    norm_shapes,
    split_patches,
)
from glimmer_local.model.weights import Unit, Weights

CONNECTOR = "connector.modality_projection.proj"
FINAL_NORM = "vision_model.post_layernorm"


class SiglipTower:
    def __init__(self, config: VisionConfig) -> None:
        self.config = config
        self.block = Block(config, norms=("layer_norm1", "layer_norm2"), attention="self_attn", output="out_proj")
        self._tile_patches = config.table_side**2

    def units(self) -> list[Unit]:
        config = self.config
        embedder = Unit(
            "model.vision_model.embeddings.",
            tensors={
                "patch_embedding.weight": (config.width, COLOURS, config.patch_size, config.patch_size),
                "patch_embedding.bias": (config.width,),
                "position_embedding.weight": (self._tile_patches, config.width),
            },
        )
        layers = range(len(config.windowed))
        blocks = [self.block.unit(f"model.vision_model.encoder.layers.{layer}.") for layer in layers]
        connector = Unit(
            "model.",
            matrices={CONNECTOR: (config.out_width, config.merge**2 * config.width)},
            tensors=norm_shapes(config, FINAL_NORM),
        )
        return [embedder, *blocks, connector]

    def encode(
        self, units: Iterator[Weights], pixels: Tensor, like: Tensor, advance: Advance
    ) -> Generator[Progress, None, Tensor]:
        config = self.config
        x = like.new_empty(len(pixels) * self._tile_patches, config.width)
        tiles = list(chunks(0, len(x), self._tile_patches))
        embedder = next(units)
        for tile, grid in zip(tiles, split_patches(pixels, config.patch_size), strict=True):
            self._embed(embedder, grid, x[tile])
        layers = len(config.windowed)
        for done in range(1, layers + 1):
            advance(next(units), x, tiles, None)
            yield Progress("vision", done, layers)
        connector = next(units)
        numbers = torch.arange(self._tile_patches, device=like.device).view(config.table_side, config.table_side)
        squares = merge_squares(numbers, config.merge)
        return torch.cat([self._connect(connector, x[tile], squares) for tile in tiles])

    def encode_bytes(self, tokens: int, dtype: torch.dtype, on_gpu: bool) -> int:
        """Merging only puts patches side by side, so a merged token is as wide as all of its patches."""
        merged_width = self.config.merge**2 * self.config.width
        return tower_bytes(self.config, tokens, self._tile_patches, merged_width, dtype, on_gpu)

    def _embed(self, weights: Weights, grid: Tensor, out: Tensor) -> None:
        """Write the first block's input for one tile, whose grid is [rows, columns, 3, size, size]."""
        weight = weights.tensors["patch_embedding.weight"].to(out)
        bias = weights.tensors["patch_embedding.bias"].to(out)
        patches = grid.flatten(0, 1).flatten(1).to(out)
        out.copy_(F.linear(patches, weight.flatten(1), bias))
        out += weights.tensors["position_embedding.weight"]

    def _connect(self, weights: Weights, tile: Tensor, squares: Tensor) -> Tensor:
        merged = layer_norm(self.config, weights, FINAL_NORM, tile)[squares].flatten(1)
        return weights.linear(CONNECTOR, merged)
