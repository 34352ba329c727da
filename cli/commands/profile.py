"""`glimmer profile`: a saved memory profile, in the terminal or as a page."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import RenderableType
from rich.text import Text

from cli import flags
from cli.render.profile_page import render_page
from cli.render.profile_tables import headline, tables
from cli.render.report import bar, show, table
from cli.render.terminal import command
from glimmer_local import GlimmerError, InputError, Profile, read_profile
from glimmer_local.files import writable, written_whole

PHASE_BAR_CELLS = 66  # With its phase's name, a bar fits in 80 columns.


def profile(
    file: Annotated[str, typer.Argument(help="Written by --memory-profile.", show_default=False)],
    html: Annotated[str | None, typer.Option(metavar="OUT", help="Write a self-contained page with a chart.")] = None,
    debug: flags.Debug = False,
) -> None:
    """Show a memory profile: planned beside measured, for each phase."""
    with command(debug) as terminal:
        memory_profile = read_profile(file)
        if html is not None:
            _write_page(memory_profile, html, profile_file=file)
        show(_sections(memory_profile))
        if html is not None:
            terminal.say(f"Wrote {html}", "dim")


def _write_page(profile: Profile, page_file: str, profile_file: str) -> None:
    path = writable(page_file, "--html")
    if path.exists() and path.samefile(Path(profile_file).expanduser()):
        raise InputError("--html would overwrite the profile. Give another name.")
    page = render_page(profile)
    try:
        with written_whole(path) as file:
            file.write(page.encode())
    except OSError as error:
        raise GlimmerError(f"Cannot write {page_file}: {error.strerror}.") from error


def _sections(profile: Profile) -> Iterator[RenderableType]:
    if not profile.peak.measured:
        yield Text(headline(profile), "bold")
        return
    yield Text.assemble((headline(profile), "bold"), f"\nMeasured: {profile.source_description}.")
    yield _phase_bars(profile)
    for (first_heading, *figure_headings), rows in tables(profile):
        yield table([first_heading, *(f">{heading}" for heading in figure_headings)], rows)


def _phase_bars(profile: Profile) -> RenderableType:
    whole_bytes = int(max(profile.budget_bytes or 0, profile.peak.measured or 0))
    rows: list[list[RenderableType]] = []
    for phase in profile.phases:
        parts = {"resident": int(phase.resident.measured or 0), "transient": int(phase.transient.measured or 0)}
        rows.append([phase.name, bar(parts, whole_bytes, PHASE_BAR_CELLS)])
    rows.append(["", Text("# resident   t transient   . left of the budget", "dim")])
    return table(None, rows)
