"""A decode step as fused launches on buffers that never move, so that a graph can replay it at any position."""

from dataclasses import dataclass

import torch
from torch import Tensor

from glimmer_local.model.buffers import ActivationLayout, Shapes, allocate_together, carve, size_of
from glimmer_local.model.cache import LayerCache
from glimmer_local.model.config import DrafterConfig, TextConfig
from glimmer_local.model.decoder import Decoder
from glimmer_local.model.fused_block import FusedBlock, Rows
from glimmer_local.model.layers import Rotation
from glimmer_local.model.weights import Weights
from quantized.formats.matrix import Stored
from quantized.kernels.fused import FusedKernels, Launch


class Inputs:
    """All that differs from step to step. It lies together on the device, so that one copy brings it."""

    def __init__(self, config: TextConfig | DrafterConfig, rows: int, dtype: torch.dtype, device: torch.device) -> None:
        self._config = config
        shapes = self.shapes(config, rows, dtype)
        self._host_bytes = torch.zeros(size_of(shapes), dtype=torch.uint8)
        self._device_bytes = self._host_bytes.to(device, copy=True)
        self._host = Rows(**carve(self._host_bytes, shapes))
        self._device = Rows(**carve(self._device_bytes, shapes))

    @staticmethod
    def shapes(config: TextConfig | DrafterConfig, rows: int, dtype: torch.dtype) -> Shapes:
        """`x` lies last, so that a copy can stop after the rows that are in use."""
        return {
            "place": Stored(torch.int32, (2,)),
            "rotation": Stored(torch.float32, (rows, 2, config.head_size)),
            "x": Stored(dtype, (rows, config.width)),
        }

    def first(self, rows: int) -> Rows:
        """Views of the first rows on the device."""
        return Rows(self._device.x[:rows], self._device.rotation[:rows], self._device.place)

    def send(self, start: int, count: int, x: Tensor | None = None) -> None:
        """Copy the inputs of `count` tokens at positions `start` on to the device. x [count, width] is on the host.

        The host's buffer is pageable, so the copy has read it by the time that this returns.
        """
        host = self._host
        host.place.copy_(torch.tensor([start, count]))
        rotation = Rotation.at(start, count, self._config.head_size, self._config.rope_theta, host.x.device)
        host.rotation[:count] = rotation.stacked()
        nbytes = int(host.x.storage_offset()) * host.x.itemsize  # all that lies before x
        if x is not None:
            rows_in_use = host.x[:count]
            rows_in_use.copy_(x)
            nbytes += rows_in_use.nbytes
        self._device_bytes[:nbytes].copy_(self._host_bytes[:nbytes], non_blocking=True)


@dataclass(frozen=True)
class StepLayout:
    """All that a step reads or writes, but for weights and the cache."""

    config: TextConfig
    rows: int
    taps: tuple[int, ...]  # the layers whose outputs a drafter wants
    dtype: torch.dtype
    on_gpu: bool

    @property
    def activations(self) -> ActivationLayout:
        return ActivationLayout(self.config, self.rows, self.dtype, self.on_gpu)

    @property
    def outputs(self) -> Shapes:
        shapes = {
            "scores": Stored(self.dtype, (self.rows, self.config.vocabulary)),
            "logits": Stored(torch.float32, (self.rows, self.config.vocabulary)),
        }
        for layer in self.taps:
            shapes[f"tap {layer}"] = Stored(self.dtype, (self.rows, self.config.width))
        return shapes

    @property
    def nbytes(self) -> int:
        inputs = Inputs.shapes(self.config, self.rows, self.dtype)
        return size_of(inputs) + self.activations.nbytes + size_of(self.outputs)


class Step:
    """The buffers of a decode step, and the launches that work in them."""

    def __init__(self, layout: StepLayout, kernels: FusedKernels, device: torch.device) -> None:
        self._decoder = Decoder(layout.config)
        self._kernels = kernels
        self._work = layout.activations.allocate(device)
        outputs = allocate_together(layout.outputs, device)
        self.inputs = Inputs(layout.config, layout.rows, layout.dtype, device)
        self.scores = outputs["scores"]  # the head's product, before its cap
        self.logits = outputs["logits"]
        self.taps = {layer: outputs[f"tap {layer}"] for layer in layout.taps}

    def block(self, weights: Weights, layer: int, cache: LayerCache, rows: int) -> list[Launch]:
        """The launches that take the first `rows` rows of `inputs` through a block, in place."""
        block = FusedBlock(self._decoder.block_specs[layer], weights, self._kernels)
        tap = self.taps[layer][:rows] if layer in self.taps else None
        return block.launches(self.inputs.first(rows), self._work[:rows], cache.keys, tap)

    def head(self, weights: Weights, rows: int) -> list[Launch]:
        """The launches that turn the last block's output into `logits`."""
        decoder = self._decoder
        x = self.inputs.first(rows).x
        normed = self._work.normed[:rows]
        scores = self.scores[:rows]
        logits = self.logits[:rows]
        return [
            self._kernels.add_norm(x, None, None, decoder.head_norm.bind(weights), normed),
            *weights.bind(normed, {decoder.head_module: scores}),
            lambda: decoder.cap(logits.copy_(scores)),
        ]
