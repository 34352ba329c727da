"""A decode step as fused launches on buffers that never move, so that a graph can replay it at any position.

A step is either one token, which writes the cache as it goes, or a tree of drafts, which leaves the cache alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from glimmer_local.model.buffers import ActivationLayout, Shapes, allocate_together, carve, size_of
from glimmer_local.model.cache import LayerCache
from glimmer_local.model.config import DrafterConfig, TextConfig
from glimmer_local.model.decoder import Decoder
from glimmer_local.model.fused_block import FusedBlock, Rows
from glimmer_local.model.layers import Rotation
from glimmer_local.model.tree import PATH_ROWS, Tree
from glimmer_local.model.weights import Weights
from quantized.formats.matrix import Stored
from quantized.kernels.fused import FusedKernels, Launch, TreeRows

HEAD_ROWS = 16  # that the head takes at once. The logits of 256 rows would take as much memory as a block.


class Inputs:
    """All that differs from step to step. It lies together on the device, so that one copy brings it."""

    def __init__(self, config: TextConfig | DrafterConfig, rows: int, dtype: torch.dtype, device: torch.device) -> None:
        self._config = config
        shapes = self.shapes(config, rows, dtype)
        self._host_bytes = torch.zeros(size_of(shapes), dtype=torch.uint8)
        self._device_bytes = self._host_bytes.to(device, copy=True)
        self._host = carve(self._host_bytes, shapes)
        self._device = carve(self._device_bytes, shapes)
        self.x = self._device["x"]
        self.picked = self._device["picked"]

    @staticmethod
    def shapes(config: TextConfig | DrafterConfig, rows: int, dtype: torch.dtype) -> Shapes:
        """`x` lies last, so that a copy can stop after the rows that are in use."""
        return {
            "place": Stored(torch.int32, (2,)),
            "tree_place": Stored(torch.int32, (2,)),
            "depths": Stored(torch.int32, (rows,)),
            "ends": Stored(torch.int32, (rows,)),
            "picked": Stored(torch.int64, (min(rows, HEAD_ROWS),)),  # rows of a tree, for the head or a drafter
            "rotation": Stored(torch.float32, (rows, 2, config.head_size)),
            "x": Stored(dtype, (rows, config.width)),
        }

    def first(self, rows: int) -> Rows:
        """Views of the first rows on the device."""
        return Rows(self.x[:rows], self._device["rotation"][:rows], self._device["place"])

    def first_as_tree(self, rows: int, keys: Tensor) -> Rows:
        """The same for a tree, which is to leave its keys and values in `keys`."""
        device = self._device
        tree = TreeRows(device["depths"][:rows], device["ends"][:rows], keys, device["tree_place"])
        return replace(self.first(rows), tree=tree)

    def send(self, start: int, count: int, x: Tensor | None = None, picked: Sequence[int] = ()) -> None:
        """Copy the inputs of `count` tokens at positions `start` on to the device. x is on the host."""
        self._write("picked", picked)
        self._send(start, self._rotation(start, count), x)

    def send_tree(self, start: int, tree: Tree, x: Tensor) -> None:
        self._write("tree_place", [0, len(tree)])
        self._write("depths", tree.depths)
        self._write("ends", tree.ends)
        self._send(start, self._rotation(start, PATH_ROWS)[tree.depths], x)

    def pick(self, rows: Sequence[int]) -> None:
        """Change `picked` alone."""
        self._write("picked", rows)
        self.picked.copy_(self._host["picked"], non_blocking=True)

    def _rotation(self, start: int, count: int) -> Tensor:
        config = self._config
        return Rotation.at(start, count, config.head_size, config.rope_theta, self._host_bytes.device).stacked()

    def _write(self, name: str, values: Sequence[int]) -> None:
        self._host[name][: len(values)] = torch.tensor(values)

    def _send(self, start: int, rotation: Tensor, x: Tensor | None) -> None:
        """The host's buffer is pageable, so the copy has read it by the time that this returns."""
        host_x = self._host["x"]
        self._write("place", [start, len(rotation)])
        self._host["rotation"][: len(rotation)] = rotation
        nbytes = int(host_x.storage_offset()) * host_x.itemsize  # all that lies before x
        if x is not None:
            rows_in_use = host_x[: len(x)]
            rows_in_use.copy_(x)
            nbytes += rows_in_use.nbytes
        self._device_bytes[:nbytes].copy_(self._host_bytes[:nbytes], non_blocking=True)


@dataclass(frozen=True)
class StepLayout:
    """All that a step reads or writes, but for weights and the cache."""

    config: TextConfig
    rows: int  # of the widest tree, or 1 if there are no drafts
    taps: tuple[int, ...]  # the layers whose outputs a drafter wants
    dtype: torch.dtype
    cache_dtype: torch.dtype
    on_gpu: bool

    @property
    def activations(self) -> ActivationLayout:
        return ActivationLayout(self.config, self.rows, self.dtype, self.on_gpu)

    @property
    def outputs(self) -> Shapes:
        config = self.config
        head_rows = min(self.rows, HEAD_ROWS)
        shapes = {
            "scores": Stored(self.dtype, (head_rows, config.vocabulary)),
            "logits": Stored(torch.float32, (head_rows, config.vocabulary)),
            "keys": Stored(self.cache_dtype, (len(config.layers), 2, config.kv_heads, self.rows, config.head_size)),
        }
        for layer in self.taps:
            shapes[f"tap {layer}"] = Stored(self.dtype, (self.rows, config.width))
        return shapes

    @property
    def nbytes(self) -> int:
        inputs = sum(size_of(Inputs.shapes(self.config, rows, self.dtype)) for rows in (1, self.rows))
        return inputs + self.activations.nbytes + size_of(self.outputs)


class Step:
    """The buffers of a decode step, and the launches that work in them."""

    def __init__(self, layout: StepLayout, kernels: FusedKernels, device: torch.device) -> None:
        self._decoder = Decoder(layout.config)
        self._kernels = kernels
        self._work = layout.activations.allocate(device)
        outputs = allocate_together(layout.outputs, device)
        self.most_rows = layout.rows
        self.token_inputs = Inputs(layout.config, 1, layout.dtype, device)
        self.tree_inputs = Inputs(layout.config, layout.rows, layout.dtype, device)
        self.scores = outputs["scores"]  # the head's product, before its cap
        self.logits = outputs["logits"]
        self.tree_keys = outputs["keys"]  # [layers, 2 (keys, values), kv heads, rows, size]
        self.taps = {layer: outputs[f"tap {layer}"] for layer in layout.taps}

    def block(self, weights: Weights, layer: int, cache: LayerCache, rows: int) -> list[Launch]:
        """The launches that take the token, or a tree of so many rows, through a block, in place."""
        block = FusedBlock(self._decoder.block_specs[layer], weights, self._kernels)
        tap = self.taps[layer][:rows] if layer in self.taps else None
        if rows == 1:
            inputs = self.token_inputs.first(1)
        else:
            inputs = self.tree_inputs.first_as_tree(rows, self.tree_keys[layer])
        return block.launches(inputs, self._work[:rows], cache.keys, tap)

    def token_head(self, weights: Weights) -> list[Launch]:
        """The launches that turn the last block's output into `logits`."""
        return self._head(weights, self.token_inputs.x)

    def tree_head(self, weights: Weights, rows: int) -> list[Launch]:
        """The same for the first so many of a tree's picked rows."""
        inputs = self.tree_inputs
        x = self._work.branch[:rows]
        gather = partial(torch.index_select, inputs.x, 0, inputs.picked[:rows], out=x)
        return [gather, *self._head(weights, x)]

    def _head(self, weights: Weights, x: Tensor) -> list[Launch]:
        decoder = self._decoder
        normed = self._work.normed[: len(x)]
        scores = self.scores[: len(x)]
        logits = self.logits[: len(x)]
        return [
            self._kernels.add_norm(x, None, None, decoder.head_norm.bind(weights), normed),
            *weights.bind(normed, {decoder.head_module: scores}),
            lambda: decoder.cap(logits.copy_(scores)),
        ]
