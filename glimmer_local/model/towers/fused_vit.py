"""A vision block as fused launches on a GPU, over as many windows at once as make a chunk. `vit.Block` is its twin."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch.nn.functional as F
from torch import Tensor

from glimmer_local.model.config import VisionConfig
from glimmer_local.model.layers import Rotation, chunks
from glimmer_local.model.towers.vit import Block
from glimmer_local.model.weights import Weights
from quantized.kernels.fused import TowerKernels, in_turn

CHUNK_ROWS = 4096


def working_values(config: VisionConfig, patches: int, span: int) -> int:
    """Beside the state: a batch's keys and values, and a chunk's normed input, its branch and its MLP."""
    chunk = min(CHUNK_ROWS, patches)
    return 2 * max(span, chunk) * config.width + chunk * (2 * config.width + max(config.mlp_width, 2 * config.width))


@dataclass(frozen=True)
class FusedVitBlock:
    block: Block
    kernels: TowerKernels

    def __call__(self, w: Weights, x: Tensor, spans: Sequence[slice], rotation: Rotation | None) -> None:
        for rows, count in _batches(spans):
            self._batch(w, x[rows], count, rotation[rows] if rotation else None)

    def _batch(self, w: Weights, x: Tensor, spans: int, rotation: Rotation | None) -> None:
        """Spans of one length that make one chunk, or a single span of several chunks."""
        block = self.block
        pieces = list(chunks(0, len(x), CHUNK_ROWS))
        k, v = x.new_empty(2, *x.shape)
        normed_rows, branch_rows = x.new_empty(2, pieces[0].stop, x.shape[1])
        for rows in pieces:
            normed = normed_rows[: rows.stop - rows.start]
            self._add_norm(w, x[rows], None, block.norms[0], normed)
            self._project(w, "k_proj", normed, k[rows], rotation[rows] if rotation else None)
            self._project(w, "v_proj", normed, v[rows], None)
        # With every key and value in hand, the rest needs only a row's own state, and can overwrite it.
        for rows in pieces:
            normed, branch = normed_rows[: rows.stop - rows.start], branch_rows[: rows.stop - rows.start]
            if len(pieces) > 1:
                self._add_norm(w, x[rows], None, block.norms[0], normed)
            self._project(w, "q_proj", normed, branch, rotation[rows] if rotation else None)
            output = f"{block.attention}.{block.output}"
            in_turn(w.bind(self._attended(branch, k, v, spans), {output: branch}))
            self._add_norm(w, x[rows], (output, branch), block.norms[1], normed)
            self._mlp(w, normed, branch)
            self._add_norm(w, x[rows], ("mlp.fc2", branch), None, None)

    def _project(self, w: Weights, name: str, normed: Tensor, out: Tensor, rotation: Rotation | None) -> None:
        module = f"{self.block.attention}.{name}"
        bias = w.tensors[f"{module}.bias"]
        in_turn(w.bind(normed, {module: out}))
        if rotation:
            self.kernels.rope(out, bias, rotation.cos, rotation.sin, w.products[module].interleaved_heads > 0)()
        else:
            self.kernels.add_bias(out, bias)()

    def _attended(self, q: Tensor, k: Tensor, v: Tensor, spans: int) -> Tensor:
        c = self.block.config
        by_heads = [one.view(spans, -1, c.heads, c.width // c.heads).transpose(1, 2) for one in (q, k, v)]
        return F.scaled_dot_product_attention(*by_heads).transpose(1, 2).contiguous().view_as(q)  # type: ignore[arg-type]

    def _mlp(self, w: Weights, normed: Tensor, out: Tensor) -> None:
        c = self.block.config
        hidden = normed.new_empty(len(normed), c.mlp_width)
        in_turn(w.bind(normed, {"mlp.fc1": hidden}))
        self.kernels.add_bias(hidden, w.tensors["mlp.fc1.bias"], c.gelu)()
        in_turn(w.bind(hidden, {"mlp.fc2": out}))

    def _add_norm(
        self, w: Weights, x: Tensor, branch: tuple[str, Tensor] | None, norm: str | None, out: Tensor | None
    ) -> None:
        """`branch` is a module, whose bias is still to be added, and its output."""
        added = (branch[1], w.tensors[f"{branch[0]}.bias"]) if branch else None
        affine = (w.tensors[f"{norm}.weight"], w.tensors[f"{norm}.bias"], self.block.config.eps) if norm else None
        self.kernels.add_layer_norm(x, added, affine, out)()


def _batches(spans: Sequence[slice]) -> Iterator[tuple[slice, int]]:
    """Runs of neighbouring spans that have one length, and how many each has."""
    for length, group in groupby(spans, lambda span: span.stop - span.start):
        alike = list(group)
        for run in chunks(0, len(alike), max(1, CHUNK_ROWS // length)):
            yield slice(alike[run.start].start, alike[run.stop - 1].stop), run.stop - run.start
