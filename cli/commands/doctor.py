"""`glimmer doctor`: a report on this machine, to paste where help is asked for."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import typer
from rich.console import Console
from rich.text import Text

import glimmer_local
from cli import flags
from cli.render.terminal import command, printable

STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red", "skipped": "dim"}


@flags.with_loading_flags
def doctor(as_json: flags.Json = False, debug: flags.Debug = False, **loading: Any) -> None:
    """Check this machine: kernels, graphs, pinning, speeds, streaming and the budget. -m smol is the quickest."""
    checks, console = [], Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    with command(debug) as terminal:
        asked: dict[str, Any] = {"on_progress": terminal.show_progress, "confirm_download": terminal.confirm_download}
        for check in glimmer_local.diagnose(**asked | loading):
            checks.append(check)
            terminal.end_progress()
            if not as_json:
                console.print(
                    Text.assemble((f"{check.status:8}", STYLES[check.status]), f"{check.name:19}", _shown(check.detail))
                )
                if check.remedy:
                    console.print(" " * 27 + _shown(check.remedy), style="bold")
        failed = sum(check.status == "failed" for check in checks)
        if as_json:
            print(json.dumps({"version": 1, "ok": not failed, "checks": list(map(asdict, checks))}))
        else:
            console.print(f"\n{failed} of {len(checks)} checks failed." if failed else "\nNo check failed.")
    raise typer.Exit(1 if failed else 0)


def _shown(text: str) -> str:
    """It is meant to be pasted in public, so the user's name is left out of paths."""
    return printable(text.replace(str(Path.home() / "_")[:-1], "~/"))
