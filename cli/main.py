"""The entry point. Nothing imported from here imports torch, so help and usage errors are immediate."""

import io
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from cli.chat import chat

app = typer.Typer(
    help="Run Muse Glimmer 30B on your own machine, inside a memory budget that holds.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(chat)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"glimmer {version('glimmer-local')}")
        raise typer.Exit


@app.callback()
def _common(
    _version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # we explain the hub's failures ourselves
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a legacy code page cannot show every answer
    app(prog_name="glimmer")
