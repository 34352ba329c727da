"""`glimmer profile`: a saved memory profile, in the terminal or as a page."""

from pathlib import Path
from typing import Annotated

import typer

from cli import flags
from cli.render.profile_tables import profile_sections
from cli.render.report import show
from cli.render.terminal import command
from glimmer_local import GlimmerError, InputError, Profile, read_profile
from glimmer_local.files import writable, written_whole


def profile(
    file: Annotated[str, typer.Argument(help="Written by --memory-profile.", show_default=False)],
    html: Annotated[str | None, typer.Option(metavar="OUT", help="Write a self-contained page with a chart.")] = None,
    debug: flags.Debug = False,
) -> None:
    """Show a memory profile: where the memory went, planned beside measured, and why a run failed."""
    with command(debug) as terminal:
        memory_profile = read_profile(file)
        if html is not None:
            _write_page(memory_profile, html, profile_file=file)
        show(profile_sections(memory_profile))
        if html is not None:
            terminal.say(f"Wrote {html}", "dim")


def _write_page(profile: Profile, page_file: str, profile_file: str) -> None:
    from glimmer_local.profiling.view.page import render_page  # which imports Jinja

    path = writable(page_file, "--html")
    if path.exists() and path.samefile(Path(profile_file).expanduser()):
        raise InputError("--html would overwrite the profile. Give another name.")
    page = render_page(profile)
    try:
        with written_whole(path) as file:
            file.write(page.encode())
    except OSError as error:
        raise GlimmerError(f"Cannot write {page_file}: {error.strerror}.") from error
