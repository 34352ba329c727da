"""`glimmer serve`: OpenAI's and Anthropic's APIs."""

import signal
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from cli import flags
from cli.render.reply import closing_line
from cli.render.terminal import command
from glimmer_local import InputError
from glimmer_local.options import LoadOptions, default_model


def _allowed(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{help} Repeatable.", show_default=False)


@flags.with_loading_flags
def serve(
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Any but loopback needs --api-key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[str | None, typer.Option(metavar="KEY", envvar="GLIMMER_API_KEY", help="For clients.")] = None,
    allow_origin: Annotated[list[str] | None, _allowed("URL", "A site whose pages may call the server.")] = None,
    allow_host: Annotated[list[str] | None, _allowed("NAME", "A name that a proxy reaches loopback by.")] = None,
    queue: Annotated[int, typer.Option(min=0, metavar="REQUESTS", help="How many may wait. More get a 429.")] = 16,
    memory_profile: flags.MemoryProfile = None,
    debug: flags.Debug = False,
    **loading: Any,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, for coding agents and chat front ends."""
    with command(debug) as terminal:
        flags.keywords(LoadOptions, loading)
        if not all(map(find_spec, ("fastapi", "uvicorn", "llguidance"))):
            raise InputError('The server needs its extra. From the clone: pip install ".[server]"')
        from glimmer_local.server.guard import Guard
        from glimmer_local.server.listen import bound, listening

        origins = tuple(origin.lower().removesuffix("/") for origin in allow_origin or ())
        guard = Guard(host, api_key, origins, tuple(name.lower() for name in allow_host or ()))
        with bound(host, port) as listener:
            from glimmer_local.server.app import make_app  # before the load, which counts what the process holds
            from glimmer_local.server.queue import RequestQueue

            with terminal.load(memory_profile=memory_profile, **loading) as model:
                line = RequestQueue(model, queue, lambda reply: terminal.say(closing_line(reply, model), "dim"))
                name, received = _name(loading["model"] or default_model()), []

                def stop(number: int, _: object) -> None:
                    signal.signal(number, signal.SIG_DFL)  # a second one does not wait
                    received.append(number)
                    line.stop()

                for number in (signal.SIGINT, signal.SIGTERM):
                    signal.signal(number, stop)
                with listening(make_app(line, guard, name), listener) as url:
                    terminal.say(f"Serving {name} with a context of {model.context:,} tokens at {url}")
                    terminal.say(f"OpenAI clients: {url}/v1    Anthropic clients: {url}", "dim")
                    line.work()
        if signal.SIGINT in received:
            raise KeyboardInterrupt


def _name(model: str) -> str:
    """Clients are not told where on this machine a model lies."""
    path = Path(model).expanduser()
    return path.resolve().name if path.exists() else model
