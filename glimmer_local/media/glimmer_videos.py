"""Muse Glimmer takes a video as a few frames a second, in pairs, each pair a small image after its timestamp."""

import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor

from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.media.glimmer_images import token_grid
from glimmer_local.media.pixels import PixelRules
from glimmer_local.media.video import PIXEL_BYTES, Video

GROUP_PAIRS = 4  # decoded and encoded at once, so that memory does not grow with a video's length


@dataclass(frozen=True)
class Clip:
    """Some of a video's pairs."""

    video: Video
    pairs: tuple[tuple[int, ...], ...]  # frame numbers

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(self.video.digest + repr(self.pairs).encode()).digest()


class GlimmerVideos:
    placeholder = "<|video|>"

    def __init__(self, settings: ConfigReader, token_side: int, image_tokens: int) -> None:
        """A clip stays within what the plan allows for an image of `image_tokens`."""
        self._rules, self._token_side, self._image_tokens = PixelRules.read(settings), token_side, image_tokens
        self._max_tokens = min(settings.integer("max_video_frame_tokens", 144), image_tokens)
        self._fps, self._max_frames = settings.number("fps", 2), settings.integer("num_frames", 96)
        self.slots = settings.integer("temporal_patch_size", 2)
        settings.choice("do_sample_frames", [True], True)
        settings.choice("frame_timestamp_format", [None, "Time: {timestamp:.1f}s"])

    def clips(self, video: Video) -> list[Clip]:
        total, slots = video.frame_count, self.slots
        count = min(int(total * self._fps / video.fps), self._max_frames, total)
        count = min(max(slots, count // slots * slots), total)
        numbers = torch.linspace(0, total - 1, count).long().clamp(max=total - 1).tolist()
        numbers += numbers[-1:] * (-count % slots)
        pairs = [tuple(numbers[first : first + slots]) for first in range(0, len(numbers), slots)]
        size = max(1, min(GROUP_PAIRS, self._image_tokens // (slots * self._pair_tokens(video))))
        return [Clip(video, tuple(pairs[first : first + size])) for first in range(0, len(pairs), size)]

    def tokens(self, clip: Clip) -> int:
        return len(clip.pairs) * self._pair_tokens(clip.video)

    def expansion(self, video: Video) -> str:
        run = self.placeholder * self._pair_tokens(video)
        pairs = (f"Time: {pair[0] / video.fps:.1f}s{run}" for clip in self.clips(video) for pair in clip.pairs)
        return f"<|vid_start|>{'<|vid_frame_separator|>'.join(pairs)}<|vid_end|>"

    def pixels(self, clip: Clip) -> Tensor:
        """[pairs, slots, 3, height, width]."""
        size = [side * self._token_side for side in self._grid(clip.video)]
        frames = clip.video.frames([number for pair in clip.pairs for number in pair])
        resized = torch.stack([self._rules.resize(torch.from_numpy(frame), *size) for frame in frames])
        return torch.unflatten(self._rules.normalize(resized), 0, (-1, self.slots))

    def pixels_bytes(self, clip: Clip) -> int:
        return (
            PIXEL_BYTES * clip.video.height * clip.video.width
            + 18 * self.slots * self.tokens(clip) * self._token_side**2
        )

    def _pair_tokens(self, video: Video) -> int:
        rows, columns = self._grid(video)
        return rows * columns

    def _grid(self, video: Video) -> tuple[int, int]:
        return token_grid(video.height, video.width, self._token_side, self._max_tokens)
