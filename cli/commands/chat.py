"""`glimmer chat`: one answer for a prompt, or a conversation without one."""

import os
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import glimmer_local
from cli import flags
from cli.chat.attaching import in_order_given, open_attachments, repeat_file_flags
from cli.chat.piped import read_piped_text
from cli.parsing import Command
from cli.render.reply import closing_line, show_reply
from cli.render.terminal import Terminal, command
from glimmer_local import InputError, RequestKeywords
from glimmer_local.options import LoadOptions, RequestOptions, Strength
from glimmer_local.profile_file import before_loading


class ChatCommand(Command):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Notes the order of the flags. Click gives --image, --video and --file a list each, which loses it."""
        args = repeat_file_flags(args)
        ctx.meta["flags"] = [argument.partition("=")[0] for argument in args]
        try:
            return super().parse_args(ctx, args)
        except typer.BadParameter as error:
            if error.param and error.param.name == "reasoning":
                error.message += " For no reasoning, use --max-reasoning-tokens 0."
            raise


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
    file: Annotated[list[str] | None, _files("A text file or a PDF.")] = None,
    pages: Annotated[str | None, typer.Option(metavar="LIST", help="Pages of a PDF or TIFF, as in 1-3,7.")] = None,
    resume: Annotated[str | None, typer.Option(metavar="FILE", help="Continue a conversation from /save.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    reasoning: Annotated[Strength | None, flags.choice(Strength, "LEVEL", "How long it thinks. Default: high.")] = None,
    max_reasoning_tokens: Annotated[int | None, typer.Option(help="Cap on reasoning. 0 answers directly.")] = None,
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
    request = RequestKeywords(
        max_tokens=max_tokens,
        max_reasoning_tokens=max_reasoning_tokens,
        logprobs=logprobs,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        seed=seed,
    )
    with command(debug) as terminal:
        # All that can be refused is refused now, before minutes go into downloading and loading.
        flags.keywords(LoadOptions, loading)
        RequestOptions.of(request)
        if logprobs and not as_json:
            raise InputError("--logprobs are shown only with --json. Add it.")
        files = in_order_given(ctx.meta["flags"], {"image": image, "video": video, "file": file})
        _refuse_to_overwrite(memory_profile, [resume, *(path for _, path in files)])
        with before_loading(memory_profile):
            attached = open_attachments(files, pages, loading["text_only"])
            conversation = _start_conversation(resume, system, reasoning)
            text = _read_question(terminal, prompt, has_files=bool(files))
            if text is not None and not text.strip() and not attached:
                raise InputError('The prompt is empty. Give one, as in: glimmer chat "Hello"')

        with terminal.load(memory_profile=memory_profile, **loading) as model:
            if text is None:
                from cli.chat.session import Session  # which imports the line editor

                resumed_file = Path(resume).expanduser() if resume else None
                Session(model, terminal, conversation, request, as_json, attached, resumed_file).run()
            else:
                messages = conversation.messages((*attached, {"type": "text", "text": text}))
                request["reasoning"] = conversation.reasoning
                events = model.stream(messages, **request)
                reply = show_reply(events, model, terminal, as_json)
                terminal.say(closing_line(reply, model), "dim")


def _refuse_to_overwrite(profile: str | None, inputs: list[str | None]) -> None:
    if profile is None:
        return
    for name in filter(None, inputs):
        with suppress(OSError):  # One of them does not exist.
            if Path(name).expanduser().samefile(Path(profile).expanduser()):
                raise InputError(f"--memory-profile would overwrite {name}. Give another name.")


def _start_conversation(
    resume: str | None, system: str | None, reasoning: Strength | None
) -> "glimmer_local.Conversation":
    """The flags override what a resumed conversation was saved with."""
    conversation = glimmer_local.Conversation.open(resume) if resume else glimmer_local.Conversation()
    return replace(conversation, system=system or conversation.system, reasoning=reasoning or conversation.reasoning)


def _read_question(terminal: Terminal, prompt: str | None, has_files: bool) -> str | None:
    """Piped text and then the prompt. At a terminal with no prompt it is None, which starts a conversation."""
    if sys.stdin is None or sys.stdin.isatty():
        return prompt
    piped = read_piped_text(terminal, has_prompt=prompt is not None)
    if piped and (prompt or has_files):  # Inside a shell's `while read` loop, the pipe holds the loop's other lines.
        terminal.say(f"Added {len(piped):,} characters of piped text. To leave it out, add <{os.devnull}", "dim")
    return "\n\n".join(part for part in (piped, prompt) if part)
