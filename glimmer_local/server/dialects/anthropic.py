"""Anthropic's Messages API."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field

from glimmer_local.errors import InputError
from glimmer_local.events import Content, Event, Finished, Reasoning, ToolCall
from glimmer_local.server.dialects.fields import Count, Effort, Fields, Probability, Seed, reasoning_options
from glimmer_local.server.dialects.parts import ImageParts, Part, separate_texts, system_messages, text_part
from glimmer_local.server.dialects.protocol import Json, ReplyContext, server_sent_event
from glimmer_local.server.errors import ApiError
from glimmer_local.server.reasoning_cache import make_call_id
from glimmer_local.server.request import ReplyStyle, Request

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
    type: Literal["enabled", "adaptive", "disabled"] = "adaptive"
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] | None = None


class FormatFields(Fields):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputFields(Fields):
    effort: Effort | None = None
    format: FormatFields | None = None


class ChoiceFields(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class AllTurns(Fields):
    type: Literal["all"]


class KeepThinking(Fields):
    """The one edit that changes nothing. Claude Code sends it with every request."""

    type: Annotated[str, Field(pattern="^clear_thinking")]
    keep: Literal["all"] | AllTurns


class ContextFields(Fields):
    edits: list[KeepThinking] = []


class Body(Fields):
    messages: list[dict[str, Any]]
    model: str | None = None
    system: Any = None
    stream: bool = False
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Probability | None = None
    top_k: Count | None = None
    seed: Seed | None = None
    stop_sequences: list[str] = []
    tools: list[dict[str, Any]] = []
    tool_choice: ChoiceFields = ChoiceFields()
    thinking: ThinkingFields = ThinkingFields()
    output_config: OutputFields = OutputFields()
    output_format: FormatFields | None = None
    context_management: ContextFields = ContextFields()
    # These label or route a request, and have no bearing on its reply.
    metadata: Any = None
    cache_control: Any = None
    service_tier: Any = None
    inference_geo: Any = None
    speed: Any = None


def read_request(body: object) -> Request:
    fields = Body.read(body)
    images = ImageParts()
    messages = system_messages(_read_parts(fields.system or [], images))
    for message in fields.messages:
        messages += _read_message(message, images)
    options = _read_options(fields)
    tools = [_read_tool(tool) for tool in fields.tools]
    style = ReplyStyle(show_reasoning=fields.thinking.display != "omitted")
    continues_assistant = bool(messages) and messages[-1]["role"] == "assistant"
    return Request(messages, tools, options, fields.model, fields.stream, style, continues_assistant)


def _read_options(fields: Body) -> dict[str, Any]:
    thinking = fields.thinking
    options = reasoning_options([fields.output_config.effort], [thinking.budget_tokens], thinking.type == "disabled")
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
        "parallel_tool_calls": not fields.tool_choice.disable_parallel_tool_use,
    }


def _read_tool_choice(choice: ChoiceFields) -> str | Json:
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


def _read_message(message: Json, images: ImageParts) -> list[Json]:
    """One message may become several: each tool result in it is a message of its own, and those come first."""
    role = message.get("role")
    if role not in ("user", "assistant", "system"):
        raise InputError(f"A message has the role {role!r:.40}. Use user, assistant or system.")
    results = []
    calls = []
    thoughts = []
    parts = []
    for block in _as_blocks(message.get("content")):
        match role, block:
            case "user", {"type": "tool_result", "tool_use_id": _}:
                results.append(_read_tool_result(block, images))
            case "assistant", {"type": "tool_use", "id": call_id, "name": name, "input": dict(arguments)}:
                calls.append({"id": call_id, "name": name, "arguments": arguments})
            case "assistant", {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case "assistant", {"type": "redacted_thinking"}:
                pass  # this is another model's reasoning, and it is encrypted
            case _:
                parts.append(_read_part(block, images))
    if role == "system":
        return system_messages(parts)
    if results and not parts:
        return results
    reasoning = "\n\n".join(thoughts)
    rest = {"role": role, "content": separate_texts(parts), "reasoning_content": reasoning, "tool_calls": calls}
    return [*results, rest]


def _read_tool_result(block: Json, images: ImageParts) -> Json:
    parts = _read_parts(block.get("content") or "", images)
    if block.get("is_error"):
        parts.insert(0, text_part("Error: "))
    return {"role": "tool", "tool_call_id": block["tool_use_id"], "content": separate_texts(parts)}


def _as_blocks(content: object) -> list[Any]:
    """Content is a list of blocks, or a bare text."""
    return content if isinstance(content, list) else [text_part(content)]


def _read_parts(content: object, images: ImageParts) -> list[Part]:
    return [_read_part(block, images) for block in _as_blocks(content)]


def _read_part(block: object, images: ImageParts) -> Part:
    match block:
        case {"type": "text", "text": text}:
            return text_part(text)
        case {"type": "document", "citations": {"enabled": True}}:
            raise InputError("glimmer cannot honour a document's citations. Leave them out.")
        case {"type": "document", "source": {"type": "text", "data": str(text)}, **about}:
            headings = [str(about[key]) for key in ("title", "context") if about.get(key)]
            return text_part("\n\n".join([*headings, text]))
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return images.make(f"data:;base64,{data}")
        case {"type": "image"}:
            return images.make(None)  # this refuses every other kind of source
    kind = block.get("type") if isinstance(block, dict) else block
    raise InputError(f"glimmer cannot take a block of type {kind!r:.40} in this form or place. Send text or an image.")


def error_body(error: ApiError) -> Json:
    default_type = "api_error" if error.status >= 500 else "invalid_request_error"
    message = str(error)
    if overflow := error.overflow:  # Claude Code compacts its history when it reads these words
        message = f"prompt is too long: {overflow.tokens} tokens > {overflow.context} maximum"
    return {"type": "error", "error": {"type": ERROR_TYPES.get(error.status, default_type), "message": message}}


def error_event(error: ApiError) -> str:
    return server_sent_event(error_body(error), "error")


class MessageWriter:
    """A message is a list of blocks. The last one stays open until another begins or the message ends."""

    def __init__(self, context: ReplyContext) -> None:
        self._reply_id = context.reply_id
        self._style = context.request.style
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
