"""`glimmer serve`: OpenAI's and Anthropic's APIs."""

import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from cli import flags
from cli.render.server_log import server_log
from cli.render.terminal import command
from glimmer_local.options import LoadOptions, default_model
from glimmer_local.server import bind


def _repeatable(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{help} Repeatable.", show_default=False)


@flags.with_loading_flags
def serve(
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Any but loopback needs --api-key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[str | None, typer.Option(metavar="KEY", envvar="GLIMMER_API_KEY", help="For clients.")] = None,
    allow_origin: Annotated[list[str] | None, _repeatable("URL", "A site whose pages may call the server.")] = None,
    allow_host: Annotated[list[str] | None, _repeatable("NAME", "A name that a proxy reaches loopback by.")] = None,
    queue: Annotated[int, typer.Option(min=0, metavar="REQUESTS", help="How many may wait. More get a 429.")] = 16,
    memory_profile: flags.MemoryProfile = None,
    debug: flags.Debug = False,
    **loading: Any,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, for coding agents and chat front ends."""
    with command(debug) as terminal:
        flags.keywords(LoadOptions, loading)
        with (
            bind(
                host, port, api_key=api_key, allowed_origins=allow_origin or (), allowed_hosts=allow_host or ()
            ) as endpoint,
            terminal.load(memory_profile=memory_profile, **loading) as model,
            server_log() as log,
        ):
            name = _public_name(loading["model"] or default_model())

            def announce(url: str) -> None:
                log.say(f"Serving {name} with a context of {model.context:,} tokens at {url}")
                log.say(f"OpenAI clients: {url}/v1    Anthropic clients: {url}")

            server = endpoint.server_for(model, name, max_waiting=queue, on_request=partial(log.request, model))
            received = _stop_on_signals(server.stop)
            server.run(on_ready=announce)
        if signal.SIGINT in received:
            raise KeyboardInterrupt


def _stop_on_signals(stop: Callable[[], None]) -> list[int]:
    """Makes Ctrl-C and SIGTERM call `stop`. Returns a list to which each signal is added as it arrives."""
    received: list[int] = []

    def handle(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # so that a second one ends the process at once
        received.append(number)
        stop()

    signal.signal(signal.SIGINT, handle)
    signal.signal(signal.SIGTERM, handle)
    return received


def _public_name(model: str) -> str:
    """The model's name for clients, who are not told where on this machine it lies."""
    path = Path(model).expanduser()
    return path.resolve().name if path.exists() else model
