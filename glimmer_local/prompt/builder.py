"""From messages to token ids, with a place kept for each image's features."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from glimmer_local.errors import InputError
from glimmer_local.options import RequestOptions
from glimmer_local.prompt.glimmer_images import GlimmerImages
from glimmer_local.prompt.messages import normalize
from glimmer_local.prompt.picture import Picture
from glimmer_local.prompt.template import Template
from glimmer_local.prompt.tiled_images import TiledImages
from glimmer_local.prompt.tokenizer import Tokenizer

ImageProcessor = GlimmerImages | TiledImages


@dataclass(frozen=True)
class PlacedImage:
    picture: Picture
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


class PromptBuilder:
    def __init__(
        self, tokenizer: Tokenizer, template: Template, images: ImageProcessor | None, why_no_vision: str | None = None
    ) -> None:
        self.tokenizer, self.template, self._images = tokenizer, template, images
        self._why_no_vision = why_no_vision or "Leave out --text-only, or use a vision model."

    def render(
        self, messages: object, options: RequestOptions, screen: Callable[[str], None]
    ) -> tuple[str, list[Picture]]:
        """`screen` sees each of the messages' texts before any copy of it is made."""

        def as_text(text: str) -> str:
            screen(text)
            return self.tokenizer.as_text(text)

        normalized, pictures = normalize(messages, as_text)
        if pictures and not self._images:
            raise InputError(f"This model is loaded without vision. {self._why_no_vision}")
        date = as_text(str(options.current_date)) if options.current_date else None
        return self.template.render(normalized, reasoning_strength=options.reasoning, current_date=date), pictures

    def image_tokens(self, pictures: list[Picture]) -> int:
        return sum(map(self._images.tokens, pictures)) if self._images else 0

    def encode(self, text: str, pictures: list[Picture]) -> Prompt:
        if not (pictures and self._images):
            return Prompt(self.tokenizer.encode(text), [])
        images = self._images
        first, *rest = text.split(images.placeholder)
        if len(rest) != len(pictures):
            raise InputError(f"The model's chat template placed {len(rest)} of the {len(pictures)} images.")
        expanded = (images.expansion(picture) + after for picture, after in zip(pictures, rest, strict=True))
        token_ids = self.tokenizer.encode(first + "".join(expanded))
        placeholder = self.tokenizer.id_of(images.placeholder)
        places = (position for position, token in enumerate(token_ids) if token == placeholder)
        return Prompt(token_ids, [PlacedImage(one, list(islice(places, images.tokens(one)))) for one in pictures])
