"""The transformer block that both vision towers are made of.

A patch attends only to the patches of its span, which is a run of rows: a window, a tile or a whole image.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from glimmer_local.events import Progress
from glimmer_local.model.config import VisionConfig
from glimmer_local.model.layers import Rotation, chunks
from glimmer_local.model.weights import Unit, Weights

CHUNK_ROWS = 1024  # All that works row by row goes in chunks. Unchunked, a large image's MLP alone takes 560 MiB.
COLOURS = 3

# Advances x [patches, width] through a block, in place, given the spans and the patches' rotation.
Advance = Callable[[Weights, Tensor, Sequence[slice], Rotation | None], None]


class Tower(Protocol):
    block: "Block"

    def units(self) -> list[Unit]:
        """The tower's weights, in the order of their use."""

    def encode(
        self, units: Iterator[Weights], pixels: Tensor, like: Tensor, advance: Advance
    ) -> Generator[Progress, None, Tensor]:
        """Turn normalized pixels [frames, 3, height, width] on the host into features [tokens, decoder width].

        A video's pixels are [pairs, time slots, 3, height, width]. It works in the dtype and on the device of `like`,
        and reports each block. `advance` is `block`, or a faster one.
        """

    def encode_bytes(self, tokens: int, dtype: torch.dtype, on_gpu: bool) -> int:
        """The most that `encode` allocates for an image of `tokens` tokens, beside its products' workspace."""


@dataclass(frozen=True)
class Block:
    """A pre-norm block. The towers' checkpoints name its parts differently, and these fields are those names."""

    config: VisionConfig
    norms: tuple[str, str]  # before attention, and before the MLP
    attention: str
    output: str  # attention's last projection

    @property
    def output_module(self) -> str:
        return f"{self.attention}.{self.output}"

    def unit(self, prefix: str) -> Unit:
        width = self.config.width
        mlp_width = self.config.mlp_width
        matrices = {f"{self.attention}.{name}": (width, width) for name in ("q_proj", "k_proj", "v_proj", self.output)}
        matrices |= {"mlp.fc1": (mlp_width, width), "mlp.fc2": (width, mlp_width)}
        biases = {f"{module}.bias": (outputs,) for module, (outputs, _) in matrices.items()}
        return Unit(prefix, matrices, biases | norm_shapes(self.config, *self.norms))

    def __call__(self, weights: Weights, x: Tensor, spans: Sequence[slice], rotation: Rotation | None) -> None:
        for span in spans:
            self._advance_span(weights, x[span], rotation_of(rotation, span))

    def _advance_span(self, weights: Weights, x: Tensor, rotation: Rotation | None) -> None:
        config = self.config
        attention_norm, mlp_norm = self.norms
        k, v = x.new_empty(2, config.heads, len(x), config.head_size)
        for rows in chunks(0, len(x), CHUNK_ROWS):
            normed = layer_norm(config, weights, attention_norm, x[rows])
            k[:, rows] = self._project(weights, "k_proj", normed, rotation_of(rotation, rows))
            v[:, rows] = self._project(weights, "v_proj", normed, None)
        # With every key and value in hand, the rest needs only a row's own state, and can overwrite it.
        for rows in chunks(0, len(x), CHUNK_ROWS):
            normed = layer_norm(config, weights, attention_norm, x[rows])
            q = self._project(weights, "q_proj", normed, rotation_of(rotation, rows))
            attended = F.scaled_dot_product_attention(q[None], k[None], v[None])[0]
            attended = attended.transpose(0, 1).flatten(1)
            x[rows] += weights.linear(self.output_module, attended)
            normed = layer_norm(config, weights, mlp_norm, x[rows])
            x[rows] += self._mlp(weights, normed)

    def _project(self, weights: Weights, name: str, normed: Tensor, rotation: Rotation | None) -> Tensor:
        """Queries, keys or values, as [heads, rows, size]."""
        out = weights.linear(f"{self.attention}.{name}", normed).view(len(normed), self.config.heads, -1)
        if rotation:
            out = rotation(out)
        return out.transpose(0, 1)

    def _mlp(self, weights: Weights, normed: Tensor) -> Tensor:
        hidden = F.gelu(weights.linear("mlp.fc1", normed), approximate=self.config.gelu)
        return weights.linear("mlp.fc2", hidden)


def block_values(config: VisionConfig, span: int) -> int:
    """How many numbers a `Block` holds beside the state, for spans of up to `span` patches."""
    keys_and_values = 2 * span * config.width
    mlp_width = 2 * config.mlp_width  # before and after the activation
    attention_width = 4 * config.width  # the normed input, the queries, what they attended, and a branch's output
    return keys_and_values + min(CHUNK_ROWS, span) * (mlp_width + attention_width)


def rotation_of(rotation: Rotation | None, rows: slice) -> Rotation | None:
    """The rotation of some rows, in a tower that has rope."""
    return rotation[rows] if rotation else None


def norm_shapes(config: VisionConfig, *names: str) -> dict[str, tuple[int, ...]]:
    return {f"{name}.{part}": (config.width,) for name in names for part in ("weight", "bias")}


def layer_norm(config: VisionConfig, weights: Weights, name: str, x: Tensor) -> Tensor:
    weight = weights.tensors[f"{name}.weight"].to(x.dtype)
    bias = weights.tensors[f"{name}.bias"].to(x.dtype)
    return F.layer_norm(x, x.shape[-1:], weight, bias, config.eps)


def map_chunks(
    compute: Callable[[slice], Tensor], rows: int, width: int, like: Tensor, chunk_rows: int | None = None
) -> Tensor:
    """Build a tensor [rows, width] from what `compute` returns for each chunk of its rows."""
    out = like.new_empty(rows, width)
    for chunk in chunks(0, rows, chunk_rows or CHUNK_ROWS):
        out[chunk] = compute(chunk)
    return out


def split_patches(pixels: Tensor, size: int) -> Tensor:
    """View [..., 3, height, width] as [..., patch rows, patch columns, 3, size, size]."""
    return pixels.unfold(-2, size, size).unfold(-2, size, size).movedim(-5, -3)


def merge_squares(grid: Tensor, merge: int) -> Tensor:
    """From a grid [..., rows, columns] of patch numbers, give each token's square of them: [tokens, merge * merge]."""
    return grid.unfold(-2, merge, merge).unfold(-2, merge, merge).reshape(-1, merge * merge)
