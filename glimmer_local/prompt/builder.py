"""From messages to token ids, with a place kept for each image's features."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice

from glimmer_local.errors import InputError
from glimmer_local.media.glimmer_images import GlimmerImages
from glimmer_local.media.glimmer_videos import Clip, GlimmerVideos
from glimmer_local.media.picture import Picture
from glimmer_local.media.tiled_images import TiledImages
from glimmer_local.media.video import Video
from glimmer_local.options import RequestOptions
from glimmer_local.prompt import glimmer_turns
from glimmer_local.prompt.messages import all_as_text, normalize
from glimmer_local.prompt.template import Template
from glimmer_local.prompt.tokenizer import Tokenizer
from glimmer_local.prompt.tools import Tool

ImageProcessor = GlimmerImages | TiledImages


@dataclass(frozen=True)
class PlacedImage:
    picture: Picture | Clip
    positions: list[int]  # one for each row of its features, ascending


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    images: list[PlacedImage]

    def identity(self) -> list[int]:
        """The token ids, but for images' placeholders, which get a negative number made from the image's contents."""
        identity = self.token_ids.copy()
        for image in self.images:
            number = -1 - int.from_bytes(image.picture.digest)
            for position in image.positions:
                identity[position] = number
        return identity


@dataclass(frozen=True)
class PromptBuilder:
    tokenizer: Tokenizer
    template: Template
    images: ImageProcessor | None
    videos: GlimmerVideos | None = None
    why_no_vision: str | None = None

    @property
    def has_channels(self) -> bool:
        return self.tokenizer.id_of("<|message|>") is not None

    def render(
        self, messages: object, options: RequestOptions, screen: Callable[[str], None], tools: Mapping[str, Tool] = {}
    ) -> tuple[str, list[Picture | Video]]:
        """`screen` sees each of the messages' texts before any copy of it is made."""

        def as_text(text: str) -> str:
            screen(text)
            return self.tokenizer.as_text(text)

        normalized, pictures = normalize(messages, as_text)
        if pictures and not self.images:
            remedy = self.why_no_vision or "Leave out --text-only, or use a vision model."
            raise InputError(f"This model is loaded without vision. {remedy}")
        if not self.videos and any(isinstance(picture, Video) for picture in pictures):
            raise InputError("This model takes no video. Use Muse Glimmer, or give a frame as an image.")
        if not self.template.has_tools and (tools or any(m["role"] == "tool" or "tool_calls" in m for m in normalized)):
            raise InputError("This model takes no tools. Use Muse Glimmer, or leave out tools and their calls.")
        render = partial(
            self.template.render,
            tools=all_as_text([tool.as_json() for tool in tools.values()], as_text) or None,
            reasoning_strength=options.reasoning,
            current_date=as_text(str(options.current_date)) if options.current_date else None,
        )
        if self.template.has_tools:
            return glimmer_turns.rendered(normalized, options.reasoning, render), pictures
        return render(normalized), pictures

    def image_tokens(self, pictures: list[Picture | Video]) -> int:
        return sum(tokens for picture in pictures for _, tokens in self._pieces(picture))

    def encode(self, text: str, pictures: list[Picture | Video]) -> Prompt:
        if not pictures:
            return Prompt(self.tokenizer.encode(text), [])
        placeholders = [processor.placeholder for processor in (self.images, self.videos) if processor]
        first, *rest = re.split("|".join(map(re.escape, placeholders)), text)
        if len(rest) != len(pictures):
            raise InputError(f"The model's chat template placed {len(rest)} of the {len(pictures)} images and videos.")
        expanded = (self._expansion(picture) + after for picture, after in zip(pictures, rest, strict=True))
        token_ids, ids = self.tokenizer.encode(first + "".join(expanded)), set(map(self.tokenizer.id_of, placeholders))
        places = (position for position, token in enumerate(token_ids) if token in ids)
        pieces = (piece for picture in pictures for piece in self._pieces(picture))
        return Prompt(token_ids, [PlacedImage(piece, list(islice(places, tokens))) for piece, tokens in pieces])

    def _expansion(self, picture: Picture | Video) -> str:
        if isinstance(picture, Video):
            assert self.videos
            return self.videos.expansion(picture)
        assert self.images
        return self.images.expansion(picture)

    def _pieces(self, picture: Picture | Video) -> list[tuple[Picture | Clip, int]]:
        """What the tower takes at once, with its number of tokens."""
        if isinstance(picture, Video):
            assert self.videos
            return [(clip, self.videos.tokens(clip)) for clip in self.videos.clips(picture)]
        assert self.images
        return [(picture, self.images.tokens(picture))]
