"""Forward passes: an image through the tower, a prompt through the decoder, and then one token at a time."""

import time
from bisect import bisect_left
from collections.abc import Generator, Sequence
from dataclasses import dataclass

from torch import Tensor

from glimmer_local.engine.blueprint import Blueprint
from glimmer_local.engine.placement import Placed
from glimmer_local.events import Progress
from glimmer_local.model.cache import LayerCache
from glimmer_local.model.layers import chunks
from glimmer_local.prompt.builder import PlacedImage, Prompt
from glimmer_local.prompt.picture import Picture
from offload.plan import Pace


@dataclass(frozen=True)
class Prefilled:
    logits: Tensor  # [vocabulary], for the token after the prompt
    vision_s: float


class Runner:
    def __init__(self, blueprint: Blueprint, placed: Placed, cache: list[LayerCache], pace: Pace, like: Tensor) -> None:
        self._blueprint, self._decoder, self._placed = blueprint, blueprint.decoder, placed
        self._cache, self._pace = cache, pace
        self._like = like  # has the activations' dtype and device

    def prefill(self, prompt: Prompt) -> Generator[Progress, None, Prefilled]:
        """Layer by layer over one segment at a time, so that a streamed block is fetched once for each segment."""
        total, layers = len(prompt.token_ids), len(self._cache)
        waiting, vision_s = list(prompt.images), 0.0
        encoded: list[tuple[PlacedImage, Tensor]] = []
        for segment in chunks(0, total, self._pace.segment_rows):
            # An image is encoded only when its segment comes, so memory does not grow with the number of images.
            while waiting and waiting[0].positions[0] < segment.stop:
                started = time.perf_counter()
                encoded.append((waiting[0], (yield from self._encode(waiting.pop(0).picture))))
                vision_s += time.perf_counter() - started
            x = self._inputs(prompt.token_ids, segment, encoded)
            encoded = [entry for entry in encoded if entry[0].positions[-1] >= segment.stop]
            for layer, weights in enumerate(self._placed.blocks):
                for rows in chunks(0, len(x), self._pace.chunk_rows):
                    start = segment.start + rows.start
                    rotation = self._decoder.rotation(start, rows.stop - rows.start, x.device)
                    self._decoder.block(weights, layer, x[rows], start, rotation, self._cache[layer])
                    yield Progress("prefill", segment.start + (layer * len(x) + rows.stop) // layers, total)
            x = x[-1:].clone()
        return Prefilled(self._decoder.logits(self._placed.head, x)[0].cpu(), vision_s)

    def step(self, token: int, position: int) -> Tensor:
        """The logits [vocabulary] for the token after this one."""
        x = self._decoder.normalize_inputs(self._embed([token]))
        rotation = self._decoder.rotation(position, 1, x.device)
        for layer, weights in enumerate(self._placed.blocks):
            self._decoder.block(weights, layer, x, position, rotation, self._cache[layer])
        return self._decoder.logits(self._placed.head, x)[0].cpu()

    def _encode(self, picture: Picture) -> Generator[Progress, None, Tensor]:
        """The picture's features, parked on the host."""
        vision = self._blueprint.vision
        assert vision
        yield Progress("vision", 0, len(vision.config.windowed))
        features = yield from vision.tower.encode(
            iter(self._placed.vision), vision.processor.pixels(picture), self._like
        )
        return features.cpu()

    def _inputs(self, token_ids: list[int], segment: slice, encoded: list[tuple[PlacedImage, Tensor]]) -> Tensor:
        x = self._like.new_empty(segment.stop - segment.start, self._decoder.config.width)
        for span in chunks(segment.start, segment.stop, self._pace.chunk_rows):
            rows = self._embed(token_ids[span])
            for image, features in encoded:
                inside = slice(*(bisect_left(image.positions, end) for end in (span.start, span.stop)))
                if places := [position - span.start for position in image.positions[inside]]:
                    rows[places] = features[inside].to(rows)
            x[span.start - segment.start : span.stop - segment.start] = self._decoder.normalize_inputs(rows)
        return x

    def _embed(self, token_ids: Sequence[int]) -> Tensor:
        """The table stays in its file: only the rows in use are read."""
        return self._blueprint.embedding.rows(token_ids).to(self._like.device).to(self._like.dtype)
