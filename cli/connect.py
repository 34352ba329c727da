"""Gets the model for a command: the one that this user's server already holds, or else one of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from cli.render.terminal import Terminal

if TYPE_CHECKING:
    from glimmer_local import Model


@contextmanager
def open_model(
    terminal: Terminal, server: str, memory_profile: str | None, loading: dict[str, Any], needs_vision: bool = False
) -> Iterator["Model"]:
    with terminal.load(memory_profile=memory_profile, **loading) as model:
        yield model
