"""`glimmer chat`: one answer for a prompt, or a conversation without one."""

import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Annotated, Any

import typer

from cli import flags
from cli.reply import show_reply
from cli.terminal import Terminal, command
from glimmer_local import GlimmerError, InputError, Reply
from glimmer_local.options import LoadOptions, RequestOptions, Strength
from glimmer_local.text import read_text

Message = dict[str, Any]


def _sampling(help: str) -> Any:
    return typer.Option(help=help, rich_help_panel="Sampling (the defaults are the checkpoint's)", show_default=False)


@flags.with_loading_flags
def chat(
    prompt: Annotated[str | None, typer.Argument(help="Leave it out for a conversation.", show_default=False)] = None,
    image: Annotated[list[str] | None, typer.Option(metavar="FILE", help="An image to ask about. Repeatable.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    reasoning: Annotated[Strength | None, typer.Option(help="How long Muse Glimmer thinks. Default: high.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Stop after this many tokens, reasoning included.")] = None,
    as_json: flags.Json = False,
    logprobs: Annotated[int, typer.Option(metavar="N", help="With --json, the N likeliest tokens at each step.")] = 0,
    temperature: Annotated[float | None, _sampling("0 is greedy.")] = None,
    top_p: Annotated[float | None, _sampling("Keep the likeliest tokens that add up to this.")] = None,
    top_k: Annotated[int | None, _sampling("Keep this many tokens; 0 keeps all.")] = None,
    min_p: Annotated[float | None, _sampling("Drop tokens below this share of the likeliest.")] = None,
    seed: Annotated[int | None, _sampling("Makes a sampled reply repeatable.")] = None,
    memory_profile: flags.MemoryProfile = None,
    debug: flags.Debug = False,
    **loading: Any,
) -> None:
    """Ask about images or text. With a prompt or piped input it answers once; otherwise it converses."""
    arguments = dict(locals())
    with command(debug) as terminal:
        # All that can be refused is refused now, before minutes go into downloading and loading.
        flags.keywords(LoadOptions, loading)
        request = flags.keywords(RequestOptions, arguments)
        if logprobs and not as_json:
            raise InputError("--logprobs are shown only with --json. Add it.")
        if image and loading["text_only"]:
            raise InputError("--image needs the vision weights. Leave out --text-only.")
        attachments = [_image_part(path) for path in image or []]
        if prompt is None and not sys.stdin.isatty():
            prompt = read_text(sys.stdin.buffer, "The piped input", "For an image, use --image FILE.").rstrip("\n")
        if prompt is not None and not prompt.strip() and not attachments:
            raise InputError('The prompt is empty. Give one, as in: glimmer chat "Hello"')
        history = [{"role": "system", "content": system}] if system else []

        with terminal.load(memory_profile=memory_profile, **loading) as loaded:

            def answer(messages: list[Message]) -> Reply:
                return show_reply(loaded.stream(messages, **request), loaded, terminal, as_json)

            if prompt is None:
                _converse(answer, history, attachments, terminal)
            else:
                answer([*history, _user_message(attachments, prompt)])


def _image_part(path: str) -> Message:
    from glimmer_local.prompt.picture import Picture

    picture = Picture.open(path)
    picture.check()
    return {"type": "image", "image": picture}


def _user_message(attachments: list[Message], text: str) -> Message:
    return {"role": "user", "content": [*attachments, {"type": "text", "text": text}]}


def _converse(
    answer: Callable[[list[Message]], Reply], history: list[Message], attachments: list[Message], terminal: Terminal
) -> None:
    """A turn joins the history only once it has been answered, so a failed or stopped one can be asked again."""
    with suppress(ImportError):
        import_module("readline")  # gives `input` editing and history
    terminal.say("Ctrl-C stops a reply. Ctrl-D or /exit leaves.", "dim")
    while True:
        try:
            if not sys.stdout.isatty():
                terminal.say("> ", end="")
            line = input("> " if sys.stdout.isatty() else "").strip()
            if line == "/exit":
                return
            if line:
                question = _user_message(attachments, line)
                history += [question, answer([*history, question]).as_message()]
                attachments = []
        except EOFError:
            terminal.say("")
            return
        except KeyboardInterrupt:
            terminal.say("")
        except GlimmerError as error:
            terminal.error(str(error))
