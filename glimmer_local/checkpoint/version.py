"""Tells Muse Glimmer 1 from 1.5. They have the same classes and tensors, and no setting gives the version."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

# A bare "1.5" is not enough, since a fine-tune may have versions of its own.
NAME_PATTERNS = {
    "1.5": re.compile(r"glimmer[-_ ]?(30b[-_ ])?v?1[._]5(?![\db])", re.IGNORECASE),
    "1": re.compile(r"glimmer[-_ ]?30b", re.IGNORECASE),
}
CONTEXTS = {"1": 131_072, "1.5": 1_048_576}
HUB_FOLDER_PREFIX = "models--"  # The hub's cache keeps a repository in models--OWNER--NAME.


@dataclass(frozen=True)
class Version:
    number: str  # "1" or "1.5"
    evidence: str  # It completes "judging by".


def names_of(path: Path) -> list[str]:
    """A file's or folder's own name, and that of the hub repository which it came from."""
    path = path.absolute()
    repositories = [part.rpartition("--")[2] for part in path.parts if part.startswith(HUB_FOLDER_PREFIX)]
    return [path.name, *repositories]


def version_by_name(names: Iterable[object]) -> Version | None:
    """The names may come from metadata, and so be missing. Any one of them that says 1.5 decides."""
    texts = [name for name in names if isinstance(name, str)]
    for number, pattern in NAME_PATTERNS.items():
        for text in texts:
            if pattern.search(text):
                return Version(number, f"the name {text!r:.80}")
    return None


def version_by_context(max_context: object) -> Version | None:
    """Converters and users do change the context length, so a name is better evidence."""
    for number, context in CONTEXTS.items():
        if max_context == context:
            return Version(number, f"its context length of {context:,}")
    return None


def assumed_order_note(path: Path, version: Version | None) -> str:
    """What the user is told when a tower does not record the order in which it reads its position table."""
    assumed = "Nothing tells the model's version, so glimmer assumes Muse Glimmer 1's."
    if version:
        assumed = f"glimmer assumes Muse Glimmer {version.number}'s, judging by {version.evidence}."
    return (
        f"{path.name} does not record the vision tower's position order (use_ij_pos_encoding). {assumed} "
        "The wrong order misreads images that are not square."
    )
