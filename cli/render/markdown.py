"""Markdown as it arrives. Finished blocks are printed for good, and only the open one is redrawn."""

import re
from collections.abc import Iterator
from typing import ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, Markdown, MarkdownElement
from rich.segment import Segment, Segments
from rich.syntax import Syntax

from cli.render.terminal import printable

FENCE = re.compile(r"\s*(`{3,}|~{3,})(.*)")
REDRAWN_CHARACTERS = 8000


class _Code(CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """With no margin and no background, so that it can be copied."""
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True)


class _Markdown(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {"fence": _Code, "code_block": _Code}

    def __init__(self, text: str) -> None:
        """Nothing that the model wrote is hidden: not what looks like HTML, a link's target, nor a line break."""
        super().__init__("", hyperlinks=False)
        parser = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
        self.parsed = parser.disable(["reference", "entity", "image"]).parse(text)
        for child in (child for token in self.parsed for child in token.children or ()):
            if child.type == "softbreak":
                child.type = "hardbreak"
            elif child.type == "link_open":  # its entities and escapes have been decoded
                child.attrs["href"] = printable(str(child.attrs["href"]))


class MarkdownStream:
    def __init__(self) -> None:
        self._console, self._text, self._printed = Console(highlight=False, markup=False, emoji=False), "", False
        self._live = Live(
            console=self._console, get_renderable=self._open_block, transient=True, refresh_per_second=12,
            redirect_stdout=False, redirect_stderr=False,
        )  # fmt: skip
        self._live.start()

    def write(self, text: str) -> None:
        self._text += printable(text)
        if cut := max(_block_starts(self._text), default=0):
            finished, self._text = self._text[:cut], self._text[cut:]
            self._live.refresh()
            self._print(finished)

    def close(self) -> None:
        rest, self._text = self._text, ""
        self._live.stop()
        self._print(rest)

    def _print(self, text: str) -> None:
        if lines := self._lines(text):
            self._console.print(_joined(lines))
            self._printed = True

    def _open_block(self) -> Segments:
        """Its last lines, since what has scrolled off the screen cannot be redrawn."""
        text = self._text
        if len(text) > REDRAWN_CHARACTERS:
            text = text[: text.find("\n") + 1][:200] + text[-REDRAWN_CHARACTERS:]
        return _joined(self._lines(text)[-max(1, self._console.height - 2) :])

    def _lines(self, text: str) -> list[list[Segment]]:
        lines = [_trimmed(line) for line in self._console.render_lines(_Markdown(text), pad=False)]
        filled = [number for number, line in enumerate(lines) if line]
        return [[]] * self._printed + lines[filled[0] : filled[-1] + 1] if filled else []


def _joined(lines: list[list[Segment]]) -> Segments:
    return Segments(segment for line in lines for segment in (*line, Segment.line()))


def _trimmed(line: list[Segment]) -> list[Segment]:
    while line and not line[-1].text.strip():
        line.pop()
    return [*line[:-1], Segment(line[-1].text.rstrip(), line[-1].style)] if line else []


def _block_starts(text: str) -> Iterator[int]:
    """Where an unindented line follows a blank one, outside any fence."""
    fence, at, after_blank = "", 0, False
    for line in text.splitlines(keepends=True):
        if after_blank and not fence and not line[0].isspace():
            yield at
        if mark := FENCE.match(line):
            closes = mark[1].startswith(fence) and not mark[2].strip()
            fence = ("" if closes else fence) if fence else mark[1] * ("`" not in mark[2])
        at, after_blank = at + len(line), not line.strip()
