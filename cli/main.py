"""The entry point. Nothing imported from here imports torch, so help and usage errors are immediate."""

import atexit
import io
import os
import sys
from contextlib import suppress
from importlib.metadata import version
from typing import Annotated

import typer

from cli.commands.bench import bench
from cli.commands.chat import ChatCommand, chat
from cli.commands.doctor import doctor
from cli.commands.eval import eval_command
from cli.commands.plan import plan
from cli.commands.profile import profile
from cli.commands.quantize import quantize
from cli.commands.serve import serve

app = typer.Typer(
    help="Run Muse Glimmer 30B on your own machine, inside a memory budget that holds.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=ChatCommand)(chat)
app.command()(serve)
app.command()(plan)
app.command()(profile)
app.command()(quantize)
app.command("eval")(eval_command)
app.command()(bench)
app.command()(doctor)


def _show_version(requested: bool) -> None:
    if requested:
        print(f"glimmer {version('glimmer-local')}")
        raise typer.Exit


@app.callback()
def _global_flags(
    _version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Declares the flags that come before a command."""


def main() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # glimmer explains the hub's failures itself.
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A legacy code page cannot show every answer. Windows would use one for a pipe or a file too.
        redirected = sys.platform == "win32" and not sys.stdout.isatty()
        sys.stdout.reconfigure(encoding="utf-8" if redirected else None, errors="replace")
    try:
        # On Windows, Click would otherwise expand `*` and `%PATH%` in a prompt.
        app(prog_name="glimmer", windows_expand_args=False)
    except SystemExit as ending:
        if "torch" in sys.modules and isinstance(ending.code, int):
            _exit_without_unloading(ending.code)
        raise


def _exit_without_unloading(status: int) -> None:
    """As a CUDA build of torch unloads, it pages in 110 MiB of kernels, which would count against the budget."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):  # The reader may have gone.
            stream.flush()
    os._exit(status)
