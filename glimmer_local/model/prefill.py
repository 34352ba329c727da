"""A segment of a prompt on its way through the decoder, a block and a chunk at a time: plain, or fused on a GPU."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from torch import Tensor

from glimmer_local.model.buffers import ActivationLayout
from glimmer_local.model.cache import LayerCache, due_tiles
from glimmer_local.model.decoder import Decoder
from glimmer_local.model.fused_block import BlockSpec, FusedBlock, Rows
from glimmer_local.model.layers import chunks
from glimmer_local.model.weights import Weights
from quantized.kernels.fused import GpuKernels, in_turn


class Segment(Protocol):
    def advance(self, w: Weights, layer: int, cache: LayerCache, chunk: slice, unwanted: int) -> None:
        """Take a chunk through a block, in place. Its first `unwanted` rows go only as far as the cache needs."""


# From the decoder, x [rows, width], its first position, and the rows of a chunk.
Prefill = Callable[[Decoder, Tensor, int, int], Segment]


class PlainSegment:
    def __init__(self, decoder: Decoder, x: Tensor, start: int, chunk_rows: int) -> None:
        self._decoder = decoder
        self._x = x
        self._start = start
        self._rotation = decoder.rotation(start, len(x), x.device)

    def advance(self, w: Weights, layer: int, cache: LayerCache, chunk: slice, unwanted: int) -> None:
        self._decoder.block(w, layer, self._x[chunk], self._start + chunk.start, self._rotation[chunk], cache, unwanted)


class FusedSegment:
    """The launches are bound afresh for each block, since neither the rows nor their count is the same twice."""

    def __init__(self, kernels: GpuKernels, decoder: Decoder, x: Tensor, start: int, chunk_rows: int) -> None:
        self._kernels = kernels
        self._config = decoder.config
        self._start = start
        rotation = decoder.rotation(start, len(x), x.device).stacked()
        self._rows = {
            chunk.start: Rows.at(x[chunk], rotation[chunk], start + chunk.start)
            for chunk in chunks(0, len(x), chunk_rows)
        }
        self._work = ActivationLayout(decoder.config, min(chunk_rows, len(x)), x.dtype, on_gpu=True).allocate(x.device)

    def advance(self, w: Weights, layer: int, cache: LayerCache, chunk: slice, unwanted: int) -> None:
        block = FusedBlock(BlockSpec.of_decoder(self._config, layer), w, self._kernels)
        rows = self._rows[chunk.start]
        count = len(rows.x)
        start = self._start + chunk.start
        attention = partial(self._kernels.chunk_attention, start=start, due_tiles=due_tiles(start, start + count))
        in_turn(block.attend(rows, self._work[:count], cache.keys, attention))
        if unwanted < count:
            in_turn(block.finish(rows.x[unwanted:], self._work[unwanted:count]))
