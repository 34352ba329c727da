"""`glimmer chat`: one answer for a prompt, or a conversation without one."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from cli import flags
from cli.chat.piped import piped_text
from cli.render.reply import closing_line, show_reply
from cli.render.terminal import command
from glimmer_local import InputError
from glimmer_local.media.attachments import Kind, attachment
from glimmer_local.options import LoadOptions, RequestOptions, Strength


class ChatCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Each repeated flag gets a list of its own, which loses their order among one another."""
        ctx.meta["flags"] = [argument.partition("=")[0] for argument in args]
        return super().parse_args(ctx, args)


def _files(help: str) -> Any:
    return typer.Option(metavar="FILE", help=f"{help} Repeatable.", show_default=False)


def _sampling(help: str) -> Any:
    return typer.Option(help=help, rich_help_panel="Sampling (the defaults are the checkpoint's)", show_default=False)


@flags.with_loading_flags
def chat(
    ctx: typer.Context,
    prompt: Annotated[str | None, typer.Argument(help="Leave it out for a conversation.", show_default=False)] = None,
    image: Annotated[list[str] | None, _files("An image to ask about.")] = None,
    video: Annotated[list[str] | None, _files("A video.")] = None,
    file: Annotated[list[str] | None, _files("A text file.")] = None,
    resume: Annotated[str | None, typer.Option(metavar="FILE", help="Continue a conversation from /save.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    reasoning: Annotated[Strength | None, typer.Option(help="How long Muse Glimmer thinks. Default: high.")] = None,
    max_reasoning_tokens: Annotated[int | None, typer.Option(help="Then it must answer. 0 answers directly.")] = None,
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
    """Ask about images, videos or text. With a prompt or piped input it answers once; otherwise it converses."""
    arguments = dict(locals())
    with command(debug) as terminal:
        # All that can be refused is refused now, before minutes go into downloading and loading.
        flags.keywords(LoadOptions, loading)
        request = flags.keywords(RequestOptions, arguments)
        if logprobs and not as_json:
            raise InputError("--logprobs are shown only with --json. Add it.")
        if (image or video) and loading["text_only"]:
            raise InputError("Images and videos need the vision weights. Leave out --text-only.")
        attached = [attachment(*one) for one in _in_order(ctx.meta["flags"], image=image, video=video, file=file)]
        from glimmer_local.prompt.conversation import Conversation

        conversation = Conversation.open(resume) if resume else Conversation()
        conversation = replace(
            conversation, system=system or conversation.system, reasoning=reasoning or conversation.reasoning
        )
        if sys.stdin is None or sys.stdin.isatty():
            text = prompt
        else:
            text = "\n\n".join(filter(None, [piped_text(terminal, has_prompt=prompt is not None), prompt]))
        if text is not None and not text.strip() and not attached:
            raise InputError('The prompt is empty. Give one, as in: glimmer chat "Hello"')

        with terminal.load(memory_profile=memory_profile, **loading) as model:
            if text is not None:
                messages = conversation.messages((*attached, {"type": "text", "text": text}))
                events = model.stream(messages, **request | {"reasoning": conversation.reasoning})
                terminal.say(closing_line(show_reply(events, model, terminal, as_json), model), "dim")
                return
            from cli.chat.session import Session

            session = Session(model, terminal, conversation, request, as_json)
            session.attached, session.file = [*attached], Path(resume).expanduser() if resume else None
            session.run()


def _in_order(given: list[str], **paths: list[str] | None) -> list[tuple[Kind, str]]:
    waiting: dict[Any, list[str]] = {kind: list(values or ()) for kind, values in paths.items()}
    kinds: list[Any] = [flag[2:] for flag in given if flag.startswith("--") and flag[2:] in waiting]
    return [(kind, waiting[kind].pop(0)) for kind in kinds if waiting[kind]]
