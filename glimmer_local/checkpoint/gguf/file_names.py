"""What a GGUF file's name says: its part of a split model, its quantization, and whether it is a vision tower."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from pathlib import PurePath
from typing import TypeVar

from glimmer_local.errors import CheckpointError

P = TypeVar("P", bound=PurePath)
SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


def is_gguf(path: PurePath) -> bool:
    return path.suffix.lower() == ".gguf" and not path.name.startswith("._")  # macOS leaves those on other disks


def parts(path: P) -> list[P]:
    """All the files of a model, given any of them."""
    if not (split := SPLIT.search(path.name)):
        return [path]
    numbers = range(1, max(int(split[2]), 1) + 1)
    return [path.with_name(SPLIT.sub(f"-{number:05}-of-{split[2]}", path.name)) for number in numbers]


def text_models(paths: Iterable[P]) -> list[P]:
    """The first file of each."""
    others = re.compile(r"mmproj|dflash|^(?!.*(?:q|f)\d).*imatrix", re.IGNORECASE)
    return sorted({parts(path)[0] for path in paths if is_gguf(path) and not others.search(path.name)})


def with_quant(paths: Iterable[P], quant: str) -> list[P]:
    """Shortest first, so that Q4_K_M is taken before UD-Q4_K_M."""
    return sorted((path for path in text_models(paths) if _has(path, quant)), key=lambda path: len(path.name))


def drafters(paths: Iterable[P], quant: str) -> list[P]:
    """A repository's only one serves whatever it is called."""
    found = sorted(path for path in paths if is_gguf(path) and "dflash" in path.name.lower())
    return found if len(found) == 1 else [path for path in found if _has(path, quant)]


def _has(path: PurePath, quant: str) -> bool:
    return bool(quant and re.search(rf"(?<![a-z0-9]){re.escape(quant)}(?![a-z0-9_])", path.name, re.IGNORECASE))


def choose(paths: list[P], quant: str, repository: str) -> P:
    if found := with_quant(paths, quant):
        return found[0]
    names = ", ".join(path.name for path in text_models(paths)[:12]) or "no GGUF models"
    raise CheckpointError(
        f"Name one of the files of {repository} by its quantization, as in {repository}:Q4_K_M. It has {names}."
    )


def towers(paths: Iterable[P], model: PurePath) -> list[P]:
    """The mmproj files, likeliest first: by how much their names resemble the model's, and 16 bits before 32."""

    def likeness(path: P) -> float:
        name = path.name.lower()
        return SequenceMatcher(None, name.replace("mmproj", ""), model.name.lower()).ratio() - 0.1 * ("f32" in name)

    return sorted(
        (path for path in paths if is_gguf(path) and "mmproj" in path.name.lower()), key=likeness, reverse=True
    )
