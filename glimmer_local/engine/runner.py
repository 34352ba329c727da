"""Forward passes: an image through the tower, a prompt through the decoder, and then a token with its drafts."""

import time
import warnings
from bisect import bisect_left
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from glimmer_local.engine.graphs import StepRunner
from glimmer_local.engine.image_cache import ImageCache
from glimmer_local.engine.memory_guard import MemoryGuard
from glimmer_local.engine.placement import PlacedWeights
from glimmer_local.engine.prefix_cache import PrefixCache
from glimmer_local.errors import GlimmerWarning
from glimmer_local.events import Progress
from glimmer_local.media.glimmer_videos import Clip
from glimmer_local.media.picture import Picture
from glimmer_local.model.cache import SLACK, LayerCache
from glimmer_local.model.config import GlimmerVisionConfig
from glimmer_local.model.drafting.drafter import OBSERVED_ROWS, Drafter
from glimmer_local.model.drafting.fused_drafter import FusedDrafter
from glimmer_local.model.layers import chunks
from glimmer_local.model.prefill import PlainSegment, Prefill
from glimmer_local.model.towers.vit import Advance
from glimmer_local.planning.model_spec import ModelSpec
from glimmer_local.prompt.builder import Prompt
from offload.plan import PrefillSchedule

LARGE_SEGMENT_ROWS = 512  # beside whose time, giving memory back to the driver costs nothing
LOGIT_ROWS = 8  # at once, when every position's logits are wanted. The sampler's workspace holds so many.


@dataclass(frozen=True)
class Prefilled:
    logits: Tensor  # [vocabulary] on the device, for the token after the prompt
    cached_tokens: int
    vision_s: float


@dataclass(frozen=True)
class Runner:
    spec: ModelSpec
    placed: PlacedWeights
    cache: list[LayerCache]
    prefix: PrefixCache
    schedule: PrefillSchedule
    like: Tensor  # an empty tensor that has the activations' dtype and device
    image_cache: ImageCache
    memory: MemoryGuard
    drafter: Drafter | None
    new_segment: Prefill = PlainSegment
    vision_block: Advance | None = None  # in place of the tower's own
    step_runner: StepRunner | None = None
    fused_drafter: FusedDrafter | None = None

    def prefill(self, prompt: Prompt, boundaries: Sequence[int]) -> Generator[Progress, None, Prefilled]:
        """Take in what the cache lacks of the prompt. `boundaries` are the positions at which its messages end."""
        identity = prompt.identity()
        cached = self.prefix.resume(identity)
        vision_s = 0.0
        yield Progress("prefill", cached, len(identity))
        for segment in self.prefix.segments(identity, boundaries, self.schedule.segment_rows):
            x = self._new_rows(segment)
            vision_s += yield from self._fill(x, prompt, segment)
            yield from self._advance(x, segment.start, len(identity), self.schedule.chunk_rows, unwanted=len(x) - 1)
            x = x[-1:].clone()
        return Prefilled(self._logits(x)[0], cached, vision_s)

    def step(self, tokens: list[int], position: int) -> Tensor:
        """The logits [tokens, vocabulary] after each, on the device. The caller tells `prefix` which tokens stay."""
        logits = self.target_pass(tokens, position)
        self.observe_pass(len(tokens), position)
        return logits

    def target_pass(self, tokens: list[int], position: int) -> Tensor:
        self.prefix.will_write(position + len(tokens))
        if self.step_runner and len(tokens) <= self.step_runner.most_rows:
            return self.step_runner(self.host_inputs(tokens), position)
        x = self._embed(tokens)
        deque(self._advance(x, position, position + len(tokens), len(tokens)), maxlen=0)
        return self._logits(x)

    def observe_pass(self, rows: int, position: int) -> None:
        """The drafter takes in the taps that a fused step has left. Any other pass has given it them already."""
        if not self.step_runner or rows > self.step_runner.most_rows:
            return
        if self.fused_drafter:
            self.fused_drafter.observe_step(position, rows)
        elif self.drafter:
            self.drafter.observe(self.step_runner.taps(self.drafter.config.taps, rows), position)

    def host_inputs(self, tokens: Sequence[int]) -> Tensor:
        return self.spec.decoder.normalize_inputs(self.spec.embedding.rows(tokens).float())

    def draft(self, tokens: Sequence[int]) -> list[int]:
        position = len(tokens) - 1
        if not self.fused_drafter:
            return self.draft_logits(tokens[-1], position).argmax(-1).tolist()
        x = self._draft_inputs(tokens[-1])
        self.prefix.will_write(position + len(x))
        return self.fused_drafter.draft(x, position)

    def draft_logits(self, token: int, position: int) -> Tensor:
        """For the tokens after this one. The drafter takes the head with no cap."""
        assert self.drafter
        states = self.drafter(self._draft_inputs(token).to(self.like), position)
        return self.placed.head.linear(self.spec.decoder.head_module, states)

    def every_logit(self, token_ids: list[int]) -> Generator[Progress | Tensor, None, None]:
        """Each position's logits in turn, from an empty cache."""
        self.prefix.resume(token_ids[:1])
        for segment in self.prefix.segments(token_ids, (), self.schedule.segment_rows):
            x = self._new_rows(segment)
            yield from self._fill(x, Prompt(token_ids, []), segment)
            yield from self._advance(x, segment.start, len(token_ids), self.schedule.chunk_rows)
            for rows in chunks(0, len(x), LOGIT_ROWS):
                yield from self._logits(x[rows]).cpu()
            del x

    def encode(self, picture: Picture | Clip) -> Generator[Progress, None, None]:
        """Decode an image or a piece of video, run the tower on it, and put its features in `image_cache`."""
        vision = self.spec.vision
        assert vision
        self.memory.enter("vision")
        yield Progress("vision", 0, len(vision.config.windowed))
        if isinstance(picture, Clip):
            pixels = self._clip_pixels(picture)
        else:
            pixels = vision.processor.pixels(self.memory.fit(picture, vision.processor.pixels_bytes))
        self.memory.trim()
        block = self.vision_block or vision.tower.block
        features = yield from vision.tower.encode(iter(self.placed.vision), pixels, self.like, block)
        self.image_cache.put(picture.digest, features)
        del pixels, features
        self.memory.enter("prefill")

    def _advance(
        self, x: Tensor, start: int, total: int, chunk_rows: int, unwanted: int = 0
    ) -> Generator[Progress, None, None]:
        """Take all of x through one layer after another, so that a streamed block is fetched once for it.

        No logits will be asked for of the first `unwanted` rows, which spares them most of the last block.
        """
        layer_count = len(self.cache)
        tapped_layers: Sequence[int] = ()
        first_tapped_row = len(x)
        if self.drafter:
            tapped_layers = self.drafter.config.taps
            first_tapped_row = max(0, len(x) - self.drafter.config.window - SLACK)  # its rings hold no more
        taps = x.new_empty(len(x) - first_tapped_row, len(tapped_layers), x.shape[1])
        segment = self.new_segment(self.spec.decoder, x, start, chunk_rows)
        for layer, weights in enumerate(self.placed.blocks):
            output_is_needed = layer < layer_count - 1 or layer in tapped_layers
            spared = 0 if output_is_needed else unwanted
            for rows in chunks(0, len(x), chunk_rows):
                segment.advance(weights, layer, self.cache[layer], rows, max(0, spared - rows.start))
                yield Progress("prefill", start + (layer * len(x) + rows.stop) // layer_count, total)
            for number, tapped_layer in enumerate(tapped_layers):
                if tapped_layer == layer:
                    taps[:, number] = x[first_tapped_row:]
        del segment  # and its activations, before the drafter needs their room
        if drafter := self.fused_drafter or self.drafter:
            for rows in chunks(0, len(taps), min(chunk_rows, OBSERVED_ROWS)):
                drafter.observe(taps[rows].flatten(1), start + first_tapped_row + rows.start)

    def _draft_inputs(self, token: int) -> Tensor:
        """The embeddings of this token and of the masks after it, with no norm, on the host."""
        assert self.drafter
        config = self.drafter.config
        pair = self.spec.embedding.rows([token, config.mask_id])
        return torch.cat([pair[:1], pair[1:].expand(config.block - 1, -1)])

    def _logits(self, x: Tensor) -> Tensor:
        return self.spec.decoder.logits(self.placed.head, x)

    def _new_rows(self, segment: slice) -> Tensor:
        rows = segment.stop - segment.start
        if rows > LARGE_SEGMENT_ROWS and self.like.is_cuda:
            self.memory.trim()  # or these rows could pin a freed block that the activations have outgrown
        return self.like.new_empty(rows, self.spec.decoder.config.width)

    def _fill(self, x: Tensor, prompt: Prompt, segment: slice) -> Generator[Progress, None, float]:
        """Write a segment's inputs into x, and return the seconds spent on its images.

        An image is encoded only when its segment comes, so memory does not grow with the number of images.
        """
        for rows in chunks(0, len(x), self.schedule.chunk_rows):
            x[rows] = self._embed(prompt.token_ids[segment][rows])
        seconds = 0.0
        for image in prompt.images:
            first = bisect_left(image.positions, segment.start)
            last = bisect_left(image.positions, segment.stop)
            if first < last and image.picture.digest not in self.image_cache:
                started = time.perf_counter()
                yield from self.encode(image.picture)
                seconds += time.perf_counter() - started
            for rows in chunks(first, last, self.schedule.chunk_rows):
                places = [position - segment.start for position in image.positions[rows]]
                x[places] = self._inputs(self.image_cache.rows(image.picture.digest, rows))
        return seconds

    def _clip_pixels(self, clip: Clip) -> Tensor:
        vision = self.spec.vision
        assert vision
        assert vision.videos
        assert isinstance(vision.config, GlimmerVisionConfig)
        self.memory.require(vision.videos.pixels_bytes(clip), f"Decoding {clip.video.name}", "Scale it down")
        pixels = vision.videos.pixels(clip)
        if vision.config.time_slots == vision.videos.slots:
            return pixels
        if clip.pairs[0][0] == 0:
            message = "A GGUF mmproj has lost its time slots, so each pair of frames is averaged into one image."
            warnings.warn(f"{message} Quick motion is lost.", GlimmerWarning, stacklevel=2)
        return pixels.mean(1, keepdim=True)

    def _embed(self, token_ids: Sequence[int]) -> Tensor:
        return self._inputs(self.spec.embedding.rows(token_ids))

    def _inputs(self, rows: Tensor) -> Tensor:
        return self.spec.decoder.normalize_inputs(rows.to(self.like.device).to(self.like.dtype))
