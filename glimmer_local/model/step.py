"""A decode step as fused launches on buffers that never move, so that a graph can replay it at any position."""

from dataclasses import dataclass

import torch
from torch import Tensor

from glimmer_local.model.buffers import ActivationLayout, Shapes, carve, size_of
from glimmer_local.model.cache import LayerCache
from glimmer_local.model.config import DrafterConfig, TextConfig
from glimmer_local.model.decoder import Decoder
from glimmer_local.model.fused_block import BlockSpec, FusedBlock, Rows
from glimmer_local.model.layers import Rotation
from glimmer_local.model.weights import Weights
from quantized.formats.matrix import Stored
from quantized.kernels.fused import FusedKernels, Launch, Norm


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
        return {
            "place": Stored(torch.int32, (2,)),
            "rotation": Stored(torch.float32, (rows, 2, config.head_size)),
            "x": Stored(dtype, (rows, config.width)),
        }

    def first(self, rows: int) -> Rows:
        return Rows(self._device.x[:rows], self._device.rotation[:rows], self._device.place)

    def send(self, start: int, count: int, x: Tensor | None = None) -> None:
        """x [count, width] is on the host. The copy has read its pageable source by the time that it returns."""
        c, host = self._config, self._host
        host.place.copy_(torch.tensor([start, count]))
        host.rotation[:count] = Rotation.at(start, count, c.head_size, c.rope_theta, host.x.device).stacked()
        stop = host.x.storage_offset() * host.x.itemsize
        if x is not None:
            stop += host.x[:count].copy_(x).nbytes
        self._device_bytes[:stop].copy_(self._host_bytes[:stop], non_blocking=True)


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
        return {
            "scores": Stored(self.dtype, (self.rows, self.config.vocabulary)),
            "logits": Stored(torch.float32, (self.rows, self.config.vocabulary)),
            **{f"tap {layer}": Stored(self.dtype, (self.rows, self.config.width)) for layer in self.taps},
        }

    @property
    def nbytes(self) -> int:
        inputs = Inputs.shapes(self.config, self.rows, self.dtype)
        return size_of(inputs) + self.activations.nbytes + size_of(self.outputs)


class Step:
    def __init__(self, layout: StepLayout, kernels: FusedKernels, device: torch.device) -> None:
        self._decoder = Decoder(layout.config)
        self._kernels = kernels
        self._work = layout.activations.allocate(device)
        outputs = carve(torch.zeros(size_of(layout.outputs), dtype=torch.uint8, device=device), layout.outputs)
        self.inputs = Inputs(layout.config, layout.rows, layout.dtype, device)
        self.scores = outputs["scores"]  # the head's product, before its cap
        self.logits = outputs["logits"]
        self.taps = {layer: outputs[f"tap {layer}"] for layer in layout.taps}

    def block(self, w: Weights, layer: int, cache: LayerCache, rows: int) -> list[Launch]:
        block = FusedBlock(BlockSpec.of_decoder(self._decoder.config, layer), w, self._kernels)
        tap = self.taps[layer][:rows] if layer in self.taps else None
        return block.launches(self.inputs.first(rows), self._work[:rows], cache.keys, tap)

    def head(self, w: Weights, rows: int) -> list[Launch]:
        decoder = self._decoder
        normed, scores, logits = self._work.normed[:rows], self.scores[:rows], self.logits[:rows]
        final_norm = Norm(w.tensors[decoder.final_norm], decoder.config.eps)
        return [
            self._kernels.add_norm(self.inputs.first(rows).x, None, None, final_norm, normed),
            *w.bind(normed, {decoder.head_module: scores}),
            lambda: decoder.cap(logits.copy_(scores)),
        ]
