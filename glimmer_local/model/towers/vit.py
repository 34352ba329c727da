"""The transformer block that both vision towers are made of."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch.nn.functional as F
from torch import Tensor

from glimmer_local.events import Progress
from glimmer_local.model.config import VisionConfig
from glimmer_local.model.layers import Rotation, chunks
from glimmer_local.model.weights import Unit, Weights

CHUNK_ROWS = 1024  # all that works row by row goes in chunks: unchunked, a large image's MLP alone takes 560 MiB


# Advances x [patches, width] through a block, in place. A patch attends to the span that it is in.
Advance = Callable[[Weights, Tensor, Sequence[slice], Rotation | None], None]


class Tower(Protocol):
    block: "Block"

    def units(self) -> list[Unit]:
        """In the order of their use."""

    def encode(
        self, units: Iterator[Weights], pixels: Tensor, like: Tensor, advance: Advance
    ) -> Generator[Progress, None, Tensor]:
        """Normalized pixels [frames, 3, height, width] on the host -> features [tokens, decoder width].

        A video's are [pairs, time slots, 3, height, width].
        Works in the dtype and on the device of `like`, and reports each block. `advance` is `block`, or a faster one.
        """


@dataclass(frozen=True)
class Block:
    """A pre-norm block. The towers' checkpoints name its parts differently."""

    config: VisionConfig
    norms: tuple[str, str]
    attention: str
    output: str

    def unit(self, prefix: str) -> Unit:
        width, mlp_width = self.config.width, self.config.mlp_width
        matrices = {f"{self.attention}.{name}": (width, width) for name in ("q_proj", "k_proj", "v_proj", self.output)}
        matrices |= {"mlp.fc1": (mlp_width, width), "mlp.fc2": (width, mlp_width)}
        biases = {f"{name}.bias": (rows,) for name, (rows, _) in matrices.items()}
        return Unit(prefix, matrices, biases | norm_tensors(self.config, *self.norms))

    def __call__(self, w: Weights, x: Tensor, spans: Sequence[slice], rotation: Rotation | None) -> None:
        for span in spans:
            self._span(w, x[span], rotation[span] if rotation else None)

    def _span(self, w: Weights, x: Tensor, rotation: Rotation | None) -> None:
        c = self.config

        def project(name: str, normed: Tensor, rows: slice) -> Tensor:  # -> [heads, rows, size]
            out = w.linear(f"{self.attention}.{name}_proj", normed).view(len(normed), c.heads, -1)
            return (rotation[rows](out) if rotation and name != "v" else out).transpose(0, 1)

        k, v = x.new_empty(2, c.heads, len(x), c.width // c.heads)
        for rows in chunks(0, len(x), CHUNK_ROWS):
            normed = layer_norm(c, w, self.norms[0], x[rows])
            k[:, rows], v[:, rows] = project("k", normed, rows), project("v", normed, rows)
        # With every key and value in hand, the rest needs only a row's own state, and can overwrite it.
        for rows in chunks(0, len(x), CHUNK_ROWS):
            q = project("q", layer_norm(c, w, self.norms[0], x[rows]), rows)
            attended = F.scaled_dot_product_attention(q[None], k[None], v[None])[0].transpose(0, 1).flatten(1)
            x[rows] += w.linear(f"{self.attention}.{self.output}", attended)
            hidden = F.gelu(w.linear("mlp.fc1", layer_norm(c, w, self.norms[1], x[rows])), approximate=c.gelu)
            x[rows] += w.linear("mlp.fc2", hidden)
            del hidden


def norm_tensors(config: VisionConfig, *names: str) -> dict[str, tuple[int, ...]]:
    return {f"{name}.{part}": (config.width,) for name in names for part in ("weight", "bias")}


def layer_norm(config: VisionConfig, w: Weights, name: str, x: Tensor) -> Tensor:
    weight, bias = (w.tensors[f"{name}.{part}"].to(x.dtype) for part in ("weight", "bias"))
    return F.layer_norm(x, x.shape[-1:], weight, bias, config.eps)


def by_chunks(function: Callable[[slice], Tensor], rows: int, width: int, like: Tensor) -> Tensor:
    out = like.new_empty(rows, width)
    for chunk in chunks(0, rows, CHUNK_ROWS):
        out[chunk] = function(chunk)
    return out


def patches(pixels: Tensor, size: int) -> Tensor:
    """A view of [..., 3, height, width] as [..., patch rows, patch columns, 3, size, size]."""
    return pixels.unfold(-2, size, size).unfold(-2, size, size).movedim(-5, -3)


def merged(grid: Tensor, merge: int) -> Tensor:
    """[..., rows, columns] of patches -> [tokens, merge * merge], each token holding one square of them."""
    return grid.unfold(-2, merge, merge).unfold(-2, merge, merge).reshape(-1, merge * merge)
