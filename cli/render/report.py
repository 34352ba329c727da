"""Tables and bars for the commands whose result is a report on stdout."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

BAR_CELLS = 76
COLOURS = dict(
    runtime="bright_black", decoder="blue", head="cyan", vision="magenta", drafter="red", kv_cache="green",
    checkpoints="bright_green", staging="magenta", transient="yellow", resident="blue",
)  # fmt: skip


def show(sections: Iterable[RenderableType]) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    for number, section in enumerate(sections):
        if number:
            console.print()
        console.print(section)


def table(headings: Sequence[str] | None, rows: Iterable[Sequence[RenderableType]]) -> Table:
    """A heading that begins with `>` has its column aligned to the right."""
    columns = (
        Column(name[1:], justify="right", no_wrap=True) if name.startswith(">") else Column(name)
        for name in headings or ()
    )
    made = Table(*columns, box=None, pad_edge=False, show_header=bool(headings))
    for row in rows:
        made.add_row(*row)
    return made


def bar(parts: Sequence[tuple[int, str, str]], whole: int, cells: int = BAR_CELLS) -> Text:
    """Parts are (size, character, style). What they leave of `whole` is dotted."""
    whole = max(whole, sum(size for size, _, _ in parts), 1)
    drawn = Text(no_wrap=True)
    for end, (_, mark, style) in zip(accumulate(size for size, _, _ in parts), parts, strict=True):
        drawn.append(mark * (round(end * cells / whole) - len(drawn)), style)
    return Text.assemble("[", drawn, ("." * (cells - len(drawn)), "dim"), "]", no_wrap=True)
