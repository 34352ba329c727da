"""From messages to token ids, with a place kept for each image's features."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from glimmer_local.errors import CheckpointError, InputError
from glimmer_local.options import RequestOptions
from glimmer_local.prompt.glimmer_images import GlimmerImages
from glimmer_local.prompt.messages import normalize
from glimmer_local.prompt.picture import Picture
from glimmer_local.prompt.template import Template
from glimmer_local.prompt.tiled_images import TiledImages
from glimmer_local.prompt.tokenizer import Tokenizer
from glimmer_local.settings import Settings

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
    def __init__(self, folder: Path, images: ImageProcessor | None) -> None:
        self.tokenizer, self.template = Tokenizer(folder / "tokenizer.json"), Template(folder)
        self._images = images

    def render(self, messages: object, options: RequestOptions) -> tuple[str, list[Picture]]:
        as_text = self.tokenizer.as_text
        normalized, pictures = normalize(messages, as_text)
        if pictures and not self._images:
            raise InputError("This model is loaded without vision. Leave out --text-only, or use a vision model.")
        date = as_text(str(options.current_date)) if options.current_date else None
        return self.template.render(normalized, reasoning_strength=options.reasoning, current_date=date), pictures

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


def read_image_processor(folder: Path, tile_tokens: int | None, max_tokens: int | None) -> ImageProcessor:
    """`tile_tokens` is set for a tower that takes tiles. Newer checkpoints nest what older ones keep in a file."""
    processor = Settings.read(folder / "processor_config.json", required=False)
    if processor.get("image_processor"):
        settings = processor.section("image_processor")
    elif (folder / "preprocessor_config.json").exists():
        settings = Settings.read(folder / "preprocessor_config.json")
    else:
        raise CheckpointError(f"{folder} has no image settings in processor_config.json. Add it, or use --text-only.")
    return TiledImages(settings, tile_tokens, max_tokens) if tile_tokens else GlimmerImages(settings, max_tokens)
