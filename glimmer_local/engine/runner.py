"""Forward passes: an image through the tower, a prompt through the decoder, and then one token at a time."""

import time
from bisect import bisect_left
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

from torch import Tensor

from glimmer_local.engine.blueprint import Blueprint
from glimmer_local.engine.features import FeatureStore
from glimmer_local.engine.placement import Placed
from glimmer_local.engine.room import Room
from glimmer_local.events import Progress
from glimmer_local.model.cache import LayerCache
from glimmer_local.model.layers import chunks
from glimmer_local.prompt.builder import Prompt
from glimmer_local.prompt.picture import Picture
from offload.plan import Pace


@dataclass(frozen=True)
class Prefilled:
    logits: Tensor  # [vocabulary], for the token after the prompt
    vision_s: float


@dataclass(frozen=True)
class Runner:
    blueprint: Blueprint
    placed: Placed
    cache: list[LayerCache]
    pace: Pace
    like: Tensor  # has the activations' dtype and device
    features: FeatureStore
    room: Room
    enter: Callable[[str], None]  # told of each change of phase

    def prefill(self, prompt: Prompt, start: int = 0) -> Generator[Progress, None, Prefilled]:
        """Layer by layer over one segment at a time, so that a streamed block is fetched once for each segment."""
        decoder, total, vision_s = self.blueprint.decoder, len(prompt.token_ids), 0.0
        for segment in chunks(start, total, self.pace.segment_rows):
            x = self.like.new_empty(segment.stop - segment.start, decoder.config.width)
            vision_s += yield from self._fill(x, prompt, segment)
            for layer, weights in enumerate(self.placed.blocks):
                for rows in chunks(0, len(x), self.pace.chunk_rows):
                    first = segment.start + rows.start
                    rotation = decoder.rotation(first, rows.stop - rows.start, x.device)
                    decoder.block(weights, layer, x[rows], first, rotation, self.cache[layer])
                    yield Progress("prefill", segment.start + (layer * len(x) + rows.stop) // len(self.cache), total)
            x = x[-1:].clone()
        return Prefilled(decoder.logits(self.placed.head, x)[0].cpu(), vision_s)

    def step(self, token: int, position: int) -> Tensor:
        """The logits [vocabulary] for the token after this one."""
        decoder = self.blueprint.decoder
        x = self._embed([token])
        rotation = decoder.rotation(position, 1, x.device)
        for layer, weights in enumerate(self.placed.blocks):
            decoder.block(weights, layer, x, position, rotation, self.cache[layer])
        return decoder.logits(self.placed.head, x)[0].cpu()

    def _fill(self, x: Tensor, prompt: Prompt, segment: slice) -> Generator[Progress, None, float]:
        """Write a segment's inputs into x, and return the seconds spent on its images.

        An image is encoded only when its segment comes, so memory does not grow with the number of images.
        """
        for rows in chunks(0, len(x), self.pace.chunk_rows):
            x[rows] = self._embed(prompt.token_ids[segment][rows])
        seconds = 0.0
        for image in prompt.images:
            first, last = (bisect_left(image.positions, end) for end in (segment.start, segment.stop))
            if first < last and image.picture.digest not in self.features:
                started = time.perf_counter()
                yield from self._encode(image.picture)
                seconds += time.perf_counter() - started
            for rows in chunks(first, last, self.pace.chunk_rows):
                places = [position - segment.start for position in image.positions[rows]]
                x[places] = self._inputs(self.features.rows(image.picture.digest, rows))
        return seconds

    def _encode(self, picture: Picture) -> Generator[Progress, None, None]:
        vision = self.blueprint.vision
        assert vision
        self.enter("vision")
        yield Progress("vision", 0, len(vision.config.windowed))
        pixels = vision.processor.pixels(self.room.fit(picture, vision.processor.pixels_bytes))
        self.room.meter.trim()
        self.features.put(picture.digest, (yield from vision.tower.encode(iter(self.placed.vision), pixels, self.like)))
        del pixels
        self.enter("prefill")

    def _embed(self, token_ids: Sequence[int]) -> Tensor:
        """The table stays in its file: only the rows in use are read."""
        return self._inputs(self.blueprint.embedding.rows(token_ids))

    def _inputs(self, rows: Tensor) -> Tensor:
        return self.blueprint.decoder.normalize_inputs(rows.to(self.like.device).to(self.like.dtype))
