"""Anthropic's Messages API."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from glimmer_local.errors import InputError
from glimmer_local.events import Content, Event, Finished, Reasoning, ToolCall
from glimmer_local.server.dialects.fields import (
    Count,
    Effort,
    Fields,
    ListOf,
    ModelName,
    PenaltyFields,
    Probability,
    Seed,
    reasoning_options,
)
from glimmer_local.server.dialects.parts import (
    Part,
    base64_part,
    limit_attachments,
    separate_texts,
    system_messages,
    text_part,
    unknown_part,
    url_part,
)
from glimmer_local.server.dialects.protocol import EVENT_STREAM, Json, ReplyContext, RouteContext, server_sent_event
from glimmer_local.server.errors import ApiError
from glimmer_local.server.reasoning_cache import make_call_id
from glimmer_local.server.request import ReplyStyle, Request

STREAM_TYPE = EVENT_STREAM
KEEP_ALIVE = server_sent_event({"type": "ping"}, "ping")
SIGNATURE = "glimmer"  # clients send a thinking block back only if it has a signature
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class ThinkingFields(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "adaptive"
    budget_tokens: Count | None = None
    display: str | None = None

    HARMLESS = ("block_binding",)


class FormatFields(Fields):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputFields(Fields):
    effort: Effort | None = None
    format: FormatFields | None = None

    UNSUPPORTED = {"task_budget": None}


class ChoiceFields(Fields):
    type: Literal["auto", "any", "tool", "none"] | None = None
    name: str | None = None
    disable_parallel_tool_use: bool = False


class KeptTurns(Fields):
    type: Literal["all", "thinking_turns"]
    value: Count | None = None


class ClearThinking(Fields):
    """Claude Code sends this edit with every request. The other edits are not honoured."""

    type: Annotated[str, Field(pattern="^clear_thinking")]
    keep: Literal["all"] | KeptTurns = "all"


class ContextFields(Fields):
    edits: ListOf[ClearThinking] = []


class Body(PenaltyFields):
    messages: list[Any]
    model: ModelName | None = None
    system: Any = None
    stream: bool = False
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Probability | None = None
    top_k: Count | None = None
    seed: Seed | None = None
    stop_sequences: ListOf[str] = []
    tools: ListOf[dict[str, Any]] = []
    tool_choice: ChoiceFields = ChoiceFields()
    thinking: ThinkingFields = ThinkingFields()
    output_config: OutputFields = OutputFields()
    output_format: FormatFields | None = None
    context_management: ContextFields = ContextFields()

    UNSUPPORTED = {"compaction": None, "container": None, "mcp_servers": [], "resumption": None, "thread": None}
    HARMLESS = ("cache_control", "diagnostics", "inference_geo", "metadata", "service_tier", "speed")


def make_router(context: RouteContext) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/messages")
    async def messages() -> Response:
        return context.exchange(read_request)

    @router.post("/v1/messages/count_tokens")
    async def count_tokens() -> Response:
        return context.exchange(read_request, count=lambda tokens: {"input_tokens": tokens})

    return router


def claims(path: str, headers: Mapping[str, str]) -> bool:
    return "anthropic-version" in headers or "/messages" in path


def read_request(body: object) -> Request:
    fields, ignored = Body.read(body)
    messages = system_messages(_read_parts(fields.system or []))
    for message in fields.messages:
        messages += _read_message(message)
    limit_attachments(messages)
    kept_turns = [edit.keep.value for edit in fields.context_management.edits if edit.keep != "all"]
    return Request(
        messages=messages,
        tools=[_read_tool(tool) for tool in fields.tools],
        options=_read_options(fields, follows_tool=any(message["role"] == "tool" for message in messages[-2:])),
        style=ReplyStyle(fields.model, fields.stream, show_reasoning=fields.thinking.display != "omitted"),
        continues_assistant=bool(messages) and messages[-1]["role"] == "assistant",
        reasoning_turns=kept_turns[0] if kept_turns else None,
        ignored_fields=ignored,
    )


def _read_options(fields: Body, follows_tool: bool) -> dict[str, Any]:
    thinking = fields.thinking
    disabled = thinking.type == "disabled" or (thinking.type == "between_tools" and not follows_tool)
    options = reasoning_options([fields.output_config.effort], [thinking.budget_tokens], disabled)
    options |= fields.penalty_options()
    if output_format := fields.output_config.format or fields.output_format:
        options["response_format"] = {"type": "json_schema", "json_schema": {"schema": output_format.json_schema}}
    return options | {
        "max_tokens": fields.max_tokens,
        "temperature": fields.temperature,
        "top_p": fields.top_p,
        "top_k": fields.top_k,
        "seed": fields.seed,
        "stop": fields.stop_sequences,
        "tool_choice": _read_tool_choice(fields.tool_choice),
        "parallel_tool_calls": False if fields.tool_choice.disable_parallel_tool_use else None,
    }


def _read_tool_choice(choice: ChoiceFields) -> str | Json | None:
    if choice.type == "tool":
        return {"type": "function", "function": {"name": choice.name}}
    return "required" if choice.type == "any" else choice.type


def _read_tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise InputError(f"The tool {tool['type']!r:.60} is one of Anthropic's own. Give tools with an input_schema.")
    description = tool.get("description") or ""
    if examples := tool.get("input_examples"):
        description = f"{description}\n\nExample inputs: {json.dumps(examples, ensure_ascii=False)}"
    return {
        "name": tool.get("name"),
        "description": description,
        "parameters": tool.get("input_schema"),
        "strict": tool.get("strict"),
    }


def _read_message(message: object) -> list[Json]:
    """One message may become several: each tool result in it is a message of its own, and those come first."""
    if not isinstance(message, dict):
        message = {"content": message}
    role = message.get("role")
    results = []
    calls = []
    thoughts = []
    parts = []
    for block in _as_blocks(message.get("content")):
        match role, block:
            case _, {"type": "tool_result"}:
                results.append(_read_tool_result(block))
            case "assistant", {"type": "tool_use"}:
                calls.append({"id": block.get("id"), "name": block.get("name"), "arguments": block.get("input")})
            case "assistant", {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case "assistant", {"type": "redacted_thinking"}:
                pass  # this is another model's reasoning, and it is encrypted
            case _:
                parts += _read_block(block)
    if role == "system":
        return [*results, *system_messages(parts)]
    if results and not (parts or calls or thoughts):
        return results
    reasoning = "\n\n".join(thoughts)
    rest = {"role": role, "content": separate_texts(parts), "reasoning_content": reasoning, "tool_calls": calls}
    return [*results, rest]


def _read_tool_result(block: Json) -> Json:
    parts = _read_parts(block.get("content"))
    if block.get("is_error") or block.get("status") == "failed":
        parts.insert(0, text_part("Error: "))
    elif block.get("status") == "running":
        parts.insert(0, text_part("Still running: "))
    return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": separate_texts(parts)}


def _as_blocks(content: object) -> list[Any]:
    """Content is a list of blocks, or a bare text."""
    if content is None:
        return []
    return content if isinstance(content, list) else [text_part(content)]


def _read_parts(content: object) -> list[Part]:
    return [part for block in _as_blocks(content) for part in _read_block(block)]


def _read_block(block: object) -> list[Part]:
    """A document's `citations` are not honoured, and are no reason to refuse it, since it stays in the history."""
    match block:
        case {
            "type": "document",
            "source": {"type": "text", "data": content} | {"type": "content", "content": content},
        }:
            return [*_headings(block, "title", "context"), *map(_read_part, _as_blocks(content))]
        case {"type": "document", "source": {"type": "base64", "data": data}, **about}:
            return [*_headings(about, "title", "context"), base64_part(data, about.get("title"))]
        case {"type": "search_result", "content": content, **about}:
            return [*_headings(about, "title", "source"), *map(_read_part, _as_blocks(content))]
    return [_read_part(block)]


def _headings(block: Any, *keys: str) -> list[Part]:
    return [text_part(block[key]) for key in keys if block.get(key)]


def _read_part(block: object) -> Part:
    match block:
        case {"type": "text", "text": text} | str(text):
            return text_part(text)
        case {"type": "image", "source": {"type": "base64", "data": data}}:
            return base64_part(data)
        case {"type": "image"} | {"type": "document", "source": {"type": "url" | "file"}}:
            return url_part(None)  # which says that only base64 is read
    return unknown_part(block)


def error_body(error: ApiError) -> Json:
    default_type = "api_error" if error.status >= 500 else "invalid_request_error"
    message = str(error)
    if overflow := error.overflow:  # Claude Code compacts its history when it reads these words
        message = error.explained(f"prompt is too long: {overflow.tokens} tokens > {overflow.context} maximum")
    return {"type": "error", "error": {"type": ERROR_TYPES.get(error.status, default_type), "message": message}}


class MessageWriter:
    """A message is a list of blocks. The last one stays open until another begins or the message ends."""

    def __init__(self, context: ReplyContext) -> None:
        self._reply_id = context.reply_id
        self._style = context.style
        self._prompt_tokens = context.prompt_tokens
        self._context_tokens = context.model.context
        self._blocks: list[Json] = []
        self._message: Json = {
            "id": f"msg_{context.reply_id}",
            "type": "message",
            "role": "assistant",
            "model": context.model_name,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(cached_tokens=0, output_tokens=0),  # neither is known until the request has run
        }

    def start(self) -> str:
        return _event("message_start", message=self._message)

    def write(self, event: Event) -> str:
        match event:
            case Reasoning(text):
                # Hidden reasoning still has its block, which stays empty.
                return self._write_text("thinking", text if self._style.show_reasoning else "")
            case Content(text):
                return self._write_text("text", text)
            case ToolCall():
                return self._write_call(event)
            case Finished():
                return self._finish(event)
        return ""

    def keep_alive(self) -> str:
        return KEEP_ALIVE

    def fail(self, error: ApiError) -> str:
        return server_sent_event(error_body(error), "error")

    def body(self) -> Json:
        return self._message

    def _write_text(self, kind: Literal["thinking", "text"], text: str) -> str:
        """In both kinds of block, and in their deltas, the text is under the key that names the kind."""
        events = ""
        if not self._blocks or self._blocks[-1]["type"] != kind:
            block = {"type": kind, kind: ""}
            if kind == "thinking":
                block["signature"] = ""
            events += self._open_block(block)
        if text:
            self._blocks[-1][kind] += text
            events += self._delta({"type": f"{kind}_delta", kind: text})
        return events

    def _write_call(self, call: ToolCall) -> str:
        call_id = make_call_id("toolu", self._reply_id, len(self._blocks))
        events = self._open_block({"type": "tool_use", "id": call_id, "name": call.name, "input": {}})
        self._blocks[-1]["input"] = call.arguments
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        return events + self._delta({"type": "input_json_delta", "partial_json": arguments})

    def _open_block(self, block: Json) -> str:
        events = self._close_block()
        self._blocks.append(block)
        return events + _event("content_block_start", index=len(self._blocks) - 1, content_block=block)

    def _close_block(self) -> str:
        if not self._blocks:
            return ""
        events = ""
        if self._blocks[-1]["type"] == "thinking":
            self._blocks[-1]["signature"] = SIGNATURE
            events += self._delta({"type": "signature_delta", "signature": SIGNATURE})
        return events + _event("content_block_stop", index=len(self._blocks) - 1)

    def _delta(self, delta: Json) -> str:
        return _event("content_block_delta", index=len(self._blocks) - 1, delta=delta)

    def _finish(self, finished: Finished) -> str:
        counts = finished.reply.usage
        usage = self._usage(counts.cached_tokens, counts.completion_tokens)
        ending = {"stop_reason": self._stop_reason(finished), "stop_sequence": finished.stop_string}
        self._message.update(ending, usage=usage)
        return self._close_block() + _event("message_delta", delta=ending, usage=usage) + _event("message_stop")

    def _stop_reason(self, finished: Finished) -> str:
        reply = finished.reply
        if reply.finish_reason == "tool_calls":
            return "tool_use"
        if reply.finish_reason == "stop":
            return "stop_sequence" if finished.stop_string else "end_turn"
        if reply.usage.prompt_tokens + reply.usage.completion_tokens >= self._context_tokens:
            return "model_context_window_exceeded"
        return "max_tokens"

    def _usage(self, cached_tokens: int, output_tokens: int) -> Json:
        """In this API, `input_tokens` leaves out those that were read from the cache."""
        return {
            "input_tokens": self._prompt_tokens - cached_tokens,
            "output_tokens": output_tokens,
            "cache_read_input_tokens": cached_tokens,
            "cache_creation_input_tokens": 0,
        }


def make_writer(context: ReplyContext) -> MessageWriter:
    return MessageWriter(context)


def _event(kind: str, **fields: Any) -> str:
    return server_sent_event({"type": kind, **fields}, kind)
