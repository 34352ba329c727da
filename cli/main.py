"""The entry point. It imports almost nothing until it is ready for Ctrl-C."""

import atexit
import io
import os
import signal
import sys
from contextlib import suppress


def main() -> None:
    handler = signal.getsignal(signal.SIGINT)  # A job in the background inherits one that ignores it.
    try:
        _exit_at_once_on_sigint()  # There is nothing to unwind yet, and an import may swallow KeyboardInterrupt.
        from cli.app import app

        _prepare_process()
        signal.signal(signal.SIGINT, handler)
        # On Windows, Click would otherwise expand `*` and `%PATH%` in a prompt.
        app(prog_name="glimmer", windows_expand_args=False)
    except KeyboardInterrupt:  # It came while Typer was building the commands.
        sys.exit(128 + signal.SIGINT)
    except SystemExit as ending:
        _exit_at_once_on_sigint()
        if "torch" in sys.modules and isinstance(ending.code, int):
            _exit_without_unloading(ending.code)
        raise


def _exit_at_once_on_sigint() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda number, _: os._exit(128 + number))


def _prepare_process() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # glimmer explains the hub's failures itself.
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A legacy code page cannot show every answer. Windows would use one for a pipe or a file too.
        redirected = sys.platform == "win32" and not sys.stdout.isatty()
        sys.stdout.reconfigure(encoding="utf-8" if redirected else None, errors="replace")


def _exit_without_unloading(status: int) -> None:
    """As a CUDA build of torch unloads, it pages in 110 MiB of kernels, which would count against the budget."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):  # The reader may have gone.
            stream.flush()
    os._exit(status)
