"""The images, videos and documents of one request: whether the model can take each, and the tokens that they need."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import PurePath
from typing import Any

from glimmer_local.errors import ContextError, InputError
from glimmer_local.media.document import Document
from glimmer_local.media.glimmer_images import GlimmerImages
from glimmer_local.media.glimmer_videos import GlimmerVideos
from glimmer_local.media.picture import Picture
from glimmer_local.media.tiled_images import TiledImages
from glimmer_local.media.video import Video
from glimmer_local.reserve import Reserve

ImageProcessor = GlimmerImages | TiledImages
Part = dict[str, Any]  # of a message's content, as a template takes it

KINDS = ("image", "image_url", "file", "video")


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


@dataclass
class Attachments:
    """It is given a request's attachments in order, and keeps those that the prompt will show."""

    images: ImageProcessor | None
    videos: GlimmerVideos | None
    why_no_vision: str | None
    context: int
    check: Callable[[Picture, bool], None]  # raises if a picture, new or past, is damaged, or too large to decode
    reserve: Reserve  # for the memory that opening a file takes
    media: list[Picture | Video] = field(default_factory=list)
    document_sizes: list[str] = field(default_factory=list)  # a sentence for each, for when the prompt is too long
    _image_tokens: int = 0

    def add(self, part: Mapping[str, Any], is_past: bool) -> tuple[list[Part], str | None]:
        """The parts that stand for an attachment, and what was left out of it. If it raises, nothing is kept."""
        if not self.images:
            remedy = self.why_no_vision or "Leave out --text-only, or use a vision model."
            raise InputError(f"This model is loaded without vision. {remedy}")
        if part["type"] != "video":
            return self._add_document(_open_document(part, self.reserve), self.images, is_past)
        if not self.videos:
            raise InputError("This model takes no video. Use Muse Glimmer, or give a frame as an image.")
        self.media.append(Video.open(part.get("video", part.get("path")), self.reserve))
        return [{"type": "video"}], None

    def _add_document(self, document: Document, images: ImageProcessor, is_past: bool) -> tuple[list[Part], str | None]:
        pages = list(document.pages)
        tokens = [images.tokens(page) for page in pages]
        left_out = None
        if document.is_paged and sum(tokens) >= self.context:
            size = _describe_size(document, tokens)
            if not is_past:
                message = f"{size} The context holds only {self.context:,} tokens."
                remedy = "Choose fewer with --pages, lower --image-max-tokens or raise --context."
                raise ContextError(f"{message} {remedy}", sum(tokens), self.context, detail=size)
            kept = _count_within(tokens, self.context // 2)
            left_out = f"{size} The context has room for only the first {kept:,}."
            del pages[kept:], tokens[kept:]

        if self._image_tokens + sum(tokens) < self.context:  # Otherwise the prompt is about to be refused.
            for page in pages:
                self.check(page, is_past)
        self._image_tokens += sum(tokens)
        self.media += pages
        if document.is_paged:
            self.document_sizes.append(_describe_size(document, tokens))

        parts = []
        for page in pages:
            if document.page_count > 1:
                parts.append(text_part(f"{PurePath(page.name).name}:"))
            parts.append({"type": "image"})
        return parts, left_out


def _open_document(part: Mapping[str, Any], reserve: Reserve) -> Document:
    source = part.get(part["type"], part.get("path", part.get("url")))
    name = None
    if isinstance(source, Mapping):  # OpenAI's shapes
        name = source.get("filename")
        source = source.get("url", source.get("file_data"))
    pages = part.get("pages")
    if not isinstance(pages, str | None):
        raise InputError(f'pages must be a string such as "1-3,7", not {type(pages).__name__}.')
    return Document.open(source, pages, name if isinstance(name, str) else None, reserve)


def _describe_size(document: Document, tokens: list[int]) -> str:
    pages = "1 page, which takes" if len(tokens) == 1 else f"{len(tokens):,} pages, which take"
    return f"{document.name} has {pages} {sum(tokens):,} tokens."


def _count_within(sizes: list[int], limit: int) -> int:
    """How many of the first sizes add up to no more than the limit."""
    return sum(total <= limit for total in accumulate(sizes))
