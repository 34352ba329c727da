"""SmolVLM's vision tower and connector: square tiles, each attended on its own."""

from collections.abc import Generator, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from glimmer_local.events import Progress
from glimmer_local.model.config import VisionConfig
from glimmer_local.model.layers import chunks
from glimmer_local.model.towers.vit import Advance, Block, layer_norm, merged, norm_tensors, patches
from glimmer_local.model.weights import Unit, Weights

CONNECTOR, FINAL_NORM = "connector.modality_projection.proj", "vision_model.post_layernorm"


class SiglipTower:
    def __init__(self, config: VisionConfig) -> None:
        self.config = config
        self.block = Block(config, norms=("layer_norm1", "layer_norm2"), attention="self_attn", output="out_proj")

    def units(self) -> list[Unit]:
        c = self.config
        embedder = {
            "patch_embedding.weight": (c.width, 3, c.patch_size, c.patch_size),
            "patch_embedding.bias": (c.width,),
            "position_embedding.weight": (c.table_side**2, c.width),
        }
        return [
            Unit("model.vision_model.embeddings.", tensors=embedder),
            *(self.block.unit(f"model.vision_model.encoder.layers.{layer}.") for layer in range(len(c.windowed))),
            Unit("model.", {CONNECTOR: (c.out_width, c.merge**2 * c.width)}, norm_tensors(c, FINAL_NORM)),
        ]

    def encode(
        self, units: Iterator[Weights], pixels: Tensor, like: Tensor, advance: Advance
    ) -> Generator[Progress, None, Tensor]:
        c = self.config
        x = like.new_empty(len(pixels) * c.table_side**2, c.width)
        tiles = list(chunks(0, len(x), c.table_side**2))
        w = next(units)
        for tile, grid in zip(tiles, patches(pixels, c.patch_size), strict=True):
            weight, bias = (w.tensors[f"patch_embedding.{part}"].to(like) for part in ("weight", "bias"))
            x[tile] = F.linear(grid.flatten(0, 1).flatten(1).to(like), weight.flatten(1), bias)
            x[tile] += w.tensors["position_embedding.weight"]
        for done in range(1, len(c.windowed) + 1):
            advance(next(units), x, tiles, None)
            yield Progress("vision", done, len(c.windowed))
        w = next(units)
        squares = merged(torch.arange(c.table_side**2, device=like.device).view(c.table_side, -1), c.merge)
        return torch.cat(
            [w.linear(CONNECTOR, layer_norm(c, w, FINAL_NORM, x[tile])[squares].flatten(1)) for tile in tiles]
        )
