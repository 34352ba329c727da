"""The kernel that was chosen for each launch shape on a card. Kernels round differently, so a choice never changes."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from quantized.kernels.cache_files import file_name, read_cached, write_cached
from quantized.kernels.gpu.mma.driver import Card
from quantized.kernels.gpu.mma.source import revision
from quantized.kernels.products import LaunchShape, Operands

_Key = tuple[str, tuple[int, ...], int]  # a LaunchShape, with its operands as text


@dataclass(frozen=True)
class Choice:
    kernel: str  # a candidate's name
    seconds: float | None = None  # of a launch, if it was timed


class Choices:
    def __init__(self, card: Card, folder: Path) -> None:
        self._path = folder / file_name((card.name, card.architecture, revision()), ".choices")
        self._known = self._read()

    def get(self, shape: LaunchShape) -> Choice | None:
        return self._known.get(_key(shape))

    def of(self, operands: Operands) -> dict[LaunchShape, Choice]:
        wanted = repr(operands)
        return {
            LaunchShape(operands, rows, tokens): choice
            for (text, rows, tokens), choice in self._known.items()
            if text == wanted
        }

    def add(self, choices: Mapping[LaunchShape, Choice]) -> bool:
        """Whether they could be saved. If not they are dropped, as the next load could not make the same choices.

        What is already on disk prevails, since another process may have put it there meanwhile.
        """
        self._known = self._read()
        merged = {_key(shape): choice for shape, choice in choices.items()} | self._known
        lines = [json.dumps([*key, choice.kernel, choice.seconds]) for key, choice in merged.items()]
        saved = write_cached(self._path, "\n".join(lines).encode())
        if saved:
            self._known = merged
        return saved

    def _read(self) -> dict[_Key, Choice]:
        with suppress(ValueError, TypeError):
            entries = map(json.loads, (read_cached(self._path) or b"").splitlines())
            return {(text, tuple(rows), tokens): Choice(name, seconds) for text, rows, tokens, name, seconds in entries}
        return {}


def _key(shape: LaunchShape) -> _Key:
    return repr(shape.operands), shape.rows, shape.tokens
