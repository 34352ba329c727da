"""`glimmer profile`: a saved memory profile, in the terminal or as a page."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import RenderableType
from rich.text import Text

from cli import flags
from cli.render.profile_page import page
from cli.render.profile_tables import headline, tables
from cli.render.report import COLOURS, bar, show, table
from cli.render.terminal import command
from glimmer_local import GlimmerError, InputError
from glimmer_local.files import writable
from glimmer_local.tasks.profiles import SOURCES, Profile, read_profile
from offload.atomic import written_whole


def profile(
    file: Annotated[str, typer.Argument(help="Written by --memory-profile.", show_default=False)],
    html: Annotated[str | None, typer.Option(metavar="OUT", help="Write a self-contained page with a chart.")] = None,
    debug: flags.Debug = False,
) -> None:
    """Show a memory profile: planned beside measured, for each phase."""
    with command(debug) as terminal:
        found = read_profile(file)
        if html is not None:
            path = writable(html, "--html")
            if path.exists() and path.samefile(Path(file).expanduser()):
                raise InputError("--html would overwrite the profile. Give another name.")
            try:
                with written_whole(path) as out:
                    out.write(page(found).encode())
            except OSError as error:
                raise GlimmerError(f"Cannot write {html}: {error.strerror}.") from error
        show(_sections(found))
        if html is not None:
            terminal.say(f"Wrote {html}", "dim")


def _sections(profile: Profile) -> Iterator[RenderableType]:
    yield Text.assemble((headline(profile), "bold"), f"\nMeasured: {SOURCES[profile.source]}.")
    whole = int(max(profile.budget_bytes or 0, profile.peak.measured or 0))
    bars: list[list[RenderableType]] = []
    for phase in profile.phases:
        parts = [(phase.resident, "#", "resident"), (phase.transient, "t", "transient")]
        bars.append(
            [phase.name, bar([(int(p.measured or 0), mark, COLOURS[kind]) for p, mark, kind in parts], whole, 66)]
        )
    yield table(None, [*bars, ["", Text("# resident   t transient   . left of the budget", "dim")]])
    for headings, rows in tables(profile):
        yield table([headings[0], *(f">{heading}" for heading in headings[1:])], rows)
