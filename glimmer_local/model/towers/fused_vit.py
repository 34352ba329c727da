"""A vision block as fused launches on a GPU, over as many windows at once as make a chunk.

`vit.Block` is its reference.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch.nn.functional as F
from torch import Tensor

from glimmer_local.model.config import VisionConfig
from glimmer_local.model.layers import Rotation, chunks
from glimmer_local.model.towers.vit import Block, rotation_of
from glimmer_local.model.weights import Weights
from quantized.kernels.fused import TowerKernels, in_turn

CHUNK_ROWS = 4096


@dataclass(frozen=True)
class FusedVitBlock:
    block: Block
    kernels: TowerKernels

    def __call__(self, weights: Weights, x: Tensor, spans: Sequence[slice], rotation: Rotation | None) -> None:
        for rows, span_count in _batch_spans(spans):
            self._advance_batch(weights, x[rows], span_count, rotation_of(rotation, rows))

    def _advance_batch(self, weights: Weights, x: Tensor, span_count: int, rotation: Rotation | None) -> None:
        """A batch is several spans of one length that make one chunk, or else a single span of several chunks."""
        attention_norm, mlp_norm = self.block.norms
        output_module = self.block.output_module
        row_chunks = list(chunks(0, len(x), CHUNK_ROWS))
        k, v = x.new_empty(2, *x.shape)
        normed_buffer, branch_buffer = x.new_empty(2, min(len(x), CHUNK_ROWS), x.shape[1])
        for rows in row_chunks:
            state = x[rows]
            normed = normed_buffer[: len(state)]
            self._add_norm(weights, state, norm=attention_norm, out=normed)
            self._project(weights, "k_proj", normed, k[rows], rotation_of(rotation, rows))
            self._project(weights, "v_proj", normed, v[rows], None)
        # With every key and value in hand, the rest needs only a row's own state, and can overwrite it.
        for rows in row_chunks:
            state = x[rows]
            normed = normed_buffer[: len(state)]
            branch = branch_buffer[: len(state)]
            if len(row_chunks) > 1:  # A single chunk's normed rows are still in the buffer.
                self._add_norm(weights, state, norm=attention_norm, out=normed)
            q = branch  # The queries have been used by the time that the branch is written.
            self._project(weights, "q_proj", normed, q, rotation_of(rotation, rows))
            in_turn(weights.bind(self._attend(q, k, v, span_count), {output_module: branch}))
            self._add_norm(weights, state, branch=(output_module, branch), norm=mlp_norm, out=normed)
            self._mlp(weights, normed, branch)
            self._add_norm(weights, state, branch=("mlp.fc2", branch))

    def _project(self, weights: Weights, name: str, normed: Tensor, out: Tensor, rotation: Rotation | None) -> None:
        module = f"{self.block.attention}.{name}"
        bias = weights.tensors[f"{module}.bias"]
        in_turn(weights.bind(normed, {module: out}))
        if rotation:
            launch = self.kernels.rope(out, bias, rotation.cos, rotation.sin, weights.is_interleaved(module))
        else:
            launch = self.kernels.add_bias(out, bias)
        launch()

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, span_count: int) -> Tensor:
        config = self.block.config

        def split_heads(x: Tensor) -> Tensor:
            return x.view(span_count, -1, config.heads, config.head_size).transpose(1, 2)

        attended = F.scaled_dot_product_attention(split_heads(q), split_heads(k), split_heads(v))
        return attended.transpose(1, 2).contiguous().view_as(q)

    def _mlp(self, weights: Weights, normed: Tensor, out: Tensor) -> None:
        """It leaves the last bias for `_add_norm` to add."""
        config = self.block.config
        hidden = normed.new_empty(len(normed), config.mlp_width)
        in_turn(weights.bind(normed, {"mlp.fc1": hidden}))
        activate = self.kernels.add_bias(hidden, weights.tensors["mlp.fc1.bias"], config.gelu)
        activate()
        in_turn(weights.bind(hidden, {"mlp.fc2": out}))

    def _add_norm(
        self,
        weights: Weights,
        x: Tensor,
        branch: tuple[str, Tensor] | None = None,
        norm: str | None = None,
        out: Tensor | None = None,
    ) -> None:
        """Add a branch to x, and then norm x into `out`. A branch is a module and its output, which lacks the bias."""
        addends = None
        if branch:
            module, output = branch
            addends = output, weights.tensors[f"{module}.bias"]
        affine = None
        if norm:
            affine = weights.tensors[f"{norm}.weight"], weights.tensors[f"{norm}.bias"], self.block.config.eps
        launch = self.kernels.add_layer_norm(x, addends, affine, out)
        launch()


def fused_block_values(config: VisionConfig, patches: int, span: int) -> int:
    """How many numbers a `FusedVitBlock` holds beside the state, for spans of up to `span` of `patches` patches."""
    chunk_rows = min(CHUNK_ROWS, patches)
    keys_and_values = 2 * max(span, chunk_rows) * config.width
    normed_and_branch = 2 * chunk_rows * config.width
    attended = 2 * chunk_rows * config.width  # attention's output, and its contiguous copy
    hidden = chunk_rows * config.mlp_width
    return keys_and_values + normed_and_branch + max(attended, hidden)


def _batch_spans(spans: Sequence[slice]) -> Iterator[tuple[slice, int]]:
    """Join neighbouring spans of one length into batches. Yields each batch's rows, and how many spans it has."""
    for length, group in groupby(spans, lambda span: span.stop - span.start):
        alike = list(group)
        spans_in_batch = max(1, CHUNK_ROWS // length)
        for numbers in chunks(0, len(alike), spans_in_batch):
            batch = alike[numbers]
            yield slice(batch[0].start, batch[-1].stop), len(batch)
