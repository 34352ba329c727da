"""Muse Glimmer takes a video as a few frames a second, in pairs, each pair a small image after its timestamp."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.media.glimmer_images import token_grid
from glimmer_local.media.pixels import NORMALIZE_BYTES_PER_PIXEL, PixelRules
from glimmer_local.media.video import Video

MAX_CLIP_PAIRS = 4  # A clip is decoded and encoded at once, so memory does not grow with a video's length.
# The release's values, for a checkpoint that has no video settings.
DEFAULT_FRAME_TOKENS = 144
DEFAULT_FPS = 2
DEFAULT_MAX_FRAMES = 96
DEFAULT_PAIR_FRAMES = 2

T = TypeVar("T")


@dataclass(frozen=True)
class Clip:
    """Some consecutive pairs of a video's sampled frames."""

    video: Video
    pairs: tuple[tuple[int, ...], ...]  # frame numbers

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(self.video.digest + repr(self.pairs).encode()).digest()


class GlimmerVideos:
    placeholder = "<|video|>"

    def __init__(self, settings: ConfigReader, token_side: int, image_tokens: int, pool: int = 1) -> None:
        """A clip stays within what the plan allows for an image of `image_tokens`.

        `token_side` is an image's, in pixels. A video's tokens are `pool` times as wide and as tall.
        """
        self._rules = PixelRules.read(settings)
        self.compression = pool**2  # The tower works as hard for one of these tokens as for so many of an image's.
        if settings.get("video_compression_ratio", self.compression) != self.compression:
            raise settings.refuse("video_compression_ratio", f"the {self.compression} of config.json's vision_config")
        self._token_side = token_side * pool
        self._max_clip_tokens = max(1, image_tokens // self.compression)
        frame_tokens = settings.integer("max_video_frame_tokens", DEFAULT_FRAME_TOKENS)
        self._max_pair_tokens = min(frame_tokens, self._max_clip_tokens)
        self._fps = settings.number("fps", DEFAULT_FPS)
        self._max_frames = settings.integer("num_frames", DEFAULT_MAX_FRAMES)
        self.slots = settings.integer("temporal_patch_size", DEFAULT_PAIR_FRAMES)  # the frames in a pair
        settings.choice("do_sample_frames", [True], True)
        settings.choice("frame_timestamp_format", [None, "Time: {timestamp:.1f}s"])

    def clips(self, video: Video) -> list[Clip]:
        pairs = self._sample_pairs(video)
        pairs_that_fit = self._max_clip_tokens // (self.slots * self._pair_tokens(video))
        clip_pairs = max(1, min(MAX_CLIP_PAIRS, pairs_that_fit))
        return [Clip(video, group) for group in _group(pairs, clip_pairs)]

    def tokens(self, clip: Clip) -> int:
        return len(clip.pairs) * self._pair_tokens(clip.video)

    def expansion(self, video: Video) -> str:
        """The text that takes the place of the video's one placeholder in the prompt."""
        placeholders = self.placeholder * self._pair_tokens(video)
        seconds = video.timeline.seconds
        pair_texts = [f"Time: {seconds[pair[0]]:.1f}s{placeholders}" for pair in self._sample_pairs(video)]
        return "<|vid_start|>" + "<|vid_frame_separator|>".join(pair_texts) + "<|vid_end|>"

    def pixels(self, clip: Clip) -> Tensor:
        """float32 [pairs, slots, 3, height, width]."""
        rows, columns = self._grid(clip.video)
        height = rows * self._token_side
        width = columns * self._token_side
        frames = clip.video.frames([number for pair in clip.pairs for number in pair])
        resized = torch.stack([self._rules.resize(torch.from_numpy(frame), height, width) for frame in frames])
        return torch.unflatten(self._rules.normalize(resized), 0, (-1, self.slots))

    def pixels_bytes(self, clip: Clip) -> int:
        """The most memory that `pixels` takes."""
        resized_pixels = self.slots * self.tokens(clip) * self._token_side**2
        return clip.video.decode_bytes + NORMALIZE_BYTES_PER_PIXEL * resized_pixels

    def _sample_pairs(self, video: Video) -> list[tuple[int, ...]]:
        """Frame numbers. A pair that only repeats the one before it, as a long still gives, is left out."""
        numbers = self._sample_by_number(video) if video.timeline.is_constant_rate else self._sample_by_time(video)
        return [pair for pair, _ in groupby(_group(numbers, self.slots))]

    def _sample_by_time(self, video: Video) -> list[int]:
        """The frames that are on the screen at evenly spaced times, from the first to the last."""
        timeline = video.timeline
        count = min(int(timeline.duration * self._fps), self._max_frames)
        whole_pairs = max(1, count // self.slots)
        return timeline.frames_at(np.linspace(0, timeline.duration, whole_pairs * self.slots))

    def _sample_by_number(self, video: Video) -> list[int]:
        """Evenly spaced frame numbers, as transformers picks them. The last is repeated if its pair is short."""
        total = video.frame_count
        count = min(int(total * self._fps / video.fps), self._max_frames, total)
        whole_pairs = max(1, count // self.slots)
        count = min(whole_pairs * self.slots, total)
        numbers: list[int] = torch.linspace(0, total - 1, count).long().clamp(max=total - 1).tolist()
        missing = -count % self.slots
        return numbers + numbers[-1:] * missing

    def _pair_tokens(self, video: Video) -> int:
        rows, columns = self._grid(video)
        return rows * columns

    def _grid(self, video: Video) -> tuple[int, int]:
        return token_grid(video.height, video.width, self._token_side, self._max_pair_tokens)


def _group(items: Sequence[T], size: int) -> list[tuple[T, ...]]:
    return [tuple(items[first : first + size]) for first in range(0, len(items), size)]
