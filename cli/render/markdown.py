"""Markdown as it arrives. Finished blocks are printed for good, and only the open one is redrawn."""

import re
from typing import ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, Markdown, MarkdownElement
from rich.segment import Segment, Segments
from rich.syntax import Syntax

from cli.render.terminal import plain_console, printable

FENCE = re.compile(r"\s*(?P<marks>`{3,}|~{3,})(?P<info>.*)")
LINE_PIECE = re.compile(r"[^\n]*\n|[^\n]+")
REDRAWS_PER_SECOND = 12
# A longer open block is redrawn from its end alone, and from its first line, which may open a fence.
REDRAWN_CHARACTERS = 8000
FIRST_LINE_CHARACTERS = 200
SPARE_SCREEN_LINES = 2

Line = list[Segment]


class _Code(CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Code has no margin and no background, so that it can be copied."""
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True)


class _Markdown(Markdown):
    """Hides nothing that the model wrote: not what looks like HTML, nor a link's target, nor a line break."""

    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {"fence": _Code, "code_block": _Code}

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)
        parser = MarkdownIt("commonmark", {"html": False})
        parser.enable(["table", "strikethrough"])
        parser.disable(["reference", "entity", "image"])
        self.parsed = parser.parse(text)
        for token in self.parsed:
            for child in token.children or ():
                if child.type == "softbreak":
                    child.type = "hardbreak"
                elif child.type == "link_open":  # The parser has decoded its entities, which may be control characters.
                    child.attrs["href"] = printable(str(child.attrs["href"]))


class _BlockSplitter:
    """Holds the open block. The next begins at an unindented line that follows a blank one outside any fence.

    Each character is looked at once, however long the block or the line.
    """

    def __init__(self) -> None:
        self.excerpt = ""  # what is redrawn of the open block, by another thread
        self._lines: list[str] = []  # the open block's whole lines
        self._pieces: list[str] = []  # of the line that has not ended
        self._tail = ""  # the open block's last characters
        self._open_fence = ""
        self._after_blank = False

    def feed(self, text: str) -> str:
        """Returns the blocks that this text finishes."""
        finished = []
        for piece in LINE_PIECE.findall(text):
            starts_unindented_line = not self._pieces and not piece[0].isspace()
            if starts_unindented_line and self._after_blank and not self._open_fence:
                finished.append(self.take())
            self._pieces.append(piece)
            self._tail = (self._tail + piece)[-REDRAWN_CHARACTERS:]
            if piece.endswith("\n"):
                self._end_line()
        is_cut = len(self._tail) == REDRAWN_CHARACTERS
        first_line = self._lines[0][:FIRST_LINE_CHARACTERS] if is_cut and self._lines else ""
        self.excerpt = first_line + self._tail
        return "".join(finished)

    def take(self) -> str:
        """Returns the open block, and forgets it."""
        text = "".join([*self._lines, *self._pieces])
        self.excerpt = ""
        self._lines = []
        self._pieces = []
        self._tail = ""
        return text

    def _end_line(self) -> None:
        line = "".join(self._pieces)
        self._lines.append(line)
        self._pieces = []
        self._open_fence = _fence_after(line, self._open_fence)
        self._after_blank = not line.strip()


class MarkdownStream:
    def __init__(self) -> None:
        self._console = plain_console()
        self._blocks = _BlockSplitter()
        self._has_printed = False
        self._live = Live(
            console=self._console,
            get_renderable=self._render_open_block,
            transient=True,
            refresh_per_second=REDRAWS_PER_SECOND,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._live.start()

    def write(self, text: str) -> None:
        if finished := self._blocks.feed(printable(text)):
            self._live.refresh()
            self._print(finished)

    def close(self) -> None:
        rest = self._blocks.take()
        self._live.stop()
        self._print(rest)

    def _print(self, text: str) -> None:
        if lines := self._render(text):
            self._console.print(_join_lines(lines))
            self._has_printed = True

    def _render_open_block(self) -> Segments:
        """Only its last lines are shown, since what has scrolled off the screen cannot be redrawn."""
        height = max(1, self._console.height - SPARE_SCREEN_LINES)
        return _join_lines(self._render(self._blocks.excerpt)[-height:])

    def _render(self, text: str) -> list[Line]:
        """The lines without blank ones at either end, but for one that parts them from what was printed before."""
        lines = [_strip_end(line) for line in self._console.render_lines(_Markdown(text), pad=False)]
        filled = [number for number, line in enumerate(lines) if line]
        if not filled:
            return []
        lines = lines[filled[0] : filled[-1] + 1]
        return [[], *lines] if self._has_printed else lines


def _join_lines(lines: list[Line]) -> Segments:
    return Segments(segment for line in lines for segment in (*line, Segment.line()))


def _strip_end(line: Line) -> Line:
    while line and not line[-1].text.strip():
        line.pop()
    if line:
        line[-1] = Segment(line[-1].text.rstrip(), line[-1].style)
    return line


def _fence_after(line: str, open_fence: str) -> str:
    """The marks of the code fence that is open after this line, or an empty string."""
    fence = FENCE.match(line)
    if not fence:
        return open_fence
    if not open_fence:
        is_inline_code = "`" in fence["info"]
        return "" if is_inline_code else fence["marks"]
    closes = fence["marks"].startswith(open_fence) and not fence["info"].strip()
    return "" if closes else open_fence
