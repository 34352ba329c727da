"""Shows one reply as it is generated: the answer on stdout, and all else on stderr."""

import json
import sys
from collections.abc import Generator
from contextlib import closing
from importlib import import_module
from typing import TYPE_CHECKING

from cli.render.terminal import Terminal
from glimmer_local import Content, Event, Finished, Progress, Reasoning, Reply
from glimmer_local.units import format_bytes

if TYPE_CHECKING:
    from cli.render.markdown import MarkdownStream
    from glimmer_local.engine.model import Model


def show_reply(events: Generator[Event, None, None], model: "Model", terminal: Terminal, as_json: bool) -> Reply:
    writing: type[Content | Reasoning] | None = None
    markdown: MarkdownStream | None = None

    def switch(channel: type[Content | Reasoning] | None) -> None:
        nonlocal writing, markdown
        terminal.end_progress()
        if channel is writing:
            return
        if markdown:
            markdown.close()
        elif writing is Content:
            print(flush=True)
        elif writing is Reasoning:
            terminal.say("\n" if channel else "")
        writing, markdown = channel, None
        if channel is Content and sys.stdout.isatty():
            markdown = import_module("cli.render.markdown").MarkdownStream()  # which is slow to import

    try:
        with closing(events):
            for event in events:
                if isinstance(event, Progress):
                    terminal.show_progress(event)
                elif isinstance(event, Finished):
                    reply = event.reply
                elif not as_json and isinstance(event, Content | Reasoning):
                    switch(type(event))
                    if isinstance(event, Reasoning):
                        terminal.say(event.text, "dim", end="")
                    elif markdown:
                        markdown.write(event.text)
                    else:  # a pipe gets the answer unaltered
                        print(event.text, end="", flush=True)
    finally:
        switch(None)
    if as_json:
        print(json.dumps(reply.to_json()), flush=True)
    if reply.finish_reason == "length":
        full = reply.usage.prompt_tokens + reply.usage.completion_tokens >= model.context
        limit = f"the end of the context, {model.context:,} tokens" if full else "--max-tokens"
        early = (
            ", before any answer. --max-reasoning-tokens leaves room for one"
            if reply.reasoning
            else ", before any answer"
        )
        terminal.say(f"The reply was cut off at {limit}{'' if reply.content else early}.", "yellow")
    return reply


def status_line(reply: Reply, model: "Model") -> str:
    """Within 80 columns, to follow each turn of a conversation."""
    usage, seconds = reply.usage, reply.timings.decode_s
    parts = [f"{usage.prompt_tokens + usage.completion_tokens:,} of {model.context:,} tokens"]
    if seconds:
        speed = f"{(usage.completion_tokens - 1) / seconds:,.1f} tok/s"
        if model.drafter_is_parked:
            speed += ", parked"
        elif (tokens_a_pass := _tokens_a_pass(reply, model)) is not None:
            speed += f", {tokens_a_pass:.1f} a pass"
        parts.append(speed)
    return " | ".join([*parts, f"peak {format_bytes(model.peak_bytes)} of {format_bytes(model.budget_bytes)}"])


def closing_line(reply: Reply, model: "Model") -> str:
    usage, timings = reply.usage, reply.timings

    def rate(tokens: int, seconds: float) -> str:
        return f" at {tokens / seconds:,.1f} tok/s" if tokens and seconds else ""

    new_tokens = usage.prompt_tokens - usage.cached_tokens
    sizes = model.peak_bytes, model.resident_bytes, model.peak_bytes - model.resident_bytes
    peak, resident, transient = map(format_bytes, sizes)
    parts = [
        *([f"vision {timings.vision_s:.1f} s"] if usage.image_tokens else []),
        *([f"{usage.cached_tokens:,} cached"] if usage.cached_tokens else []),
        f"{new_tokens:,} in{rate(new_tokens, timings.prefill_s)}",
        f"{usage.completion_tokens:,} out{rate(usage.completion_tokens - 1, timings.decode_s)}",
        f"peak {peak} of {format_bytes(model.budget_bytes)} ({resident} resident, {transient} transient)",
    ]
    plan = model.plan
    if "head" in plan.automatic and plan.settings["head"] != "exact":
        parts.append(f"{plan.settings['head']} head")
    if (tokens_a_pass := _tokens_a_pass(reply, model)) is not None:
        draft, parked = reply.draft, ", parked" * model.drafter_is_parked
        parts.append(f"{draft.accepted:,} of {draft.proposed:,} drafts accepted, {tokens_a_pass:.1f} tok/pass{parked}")
    if streamed := plan.blocks["decoder"]["streamed"]:
        parts.append(f"{streamed} of {sum(plan.blocks['decoder'].values())} blocks streamed")
    return " | ".join(parts)


def _tokens_a_pass(reply: Reply, model: "Model") -> float | None:
    """None without drafting. The first token comes from prefill, which is not a pass."""
    if model.plan.settings["draft"] == "none" or not reply.draft.passes:
        return None
    return (reply.usage.completion_tokens - 1) / reply.draft.passes
