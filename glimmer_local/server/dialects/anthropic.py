"""Anthropic's messages."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from glimmer_local.errors import InputError
from glimmer_local.events import Content, Event, Finished, Reasoning, ToolCall
from glimmer_local.server.dialects.protocol import Json, Refusal, ReplyContext, sent
from glimmer_local.server.reasoning_cache import call_id
from glimmer_local.server.request import Count, Effort, Fields, Part, Parts, Request, Share, reasoning_options

KEEP_ALIVE = sent({"type": "ping"}, "ping")
SIGNATURE = "glimmer"  # clients send a thinking block back only if it has one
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
    top_p: Share | None = None
    top_k: Count | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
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


def read(body: object) -> Request:
    b, parts = Body.read(body), Parts()
    messages = parts.system([_part(block, parts) for block in _blocks(b.system or [])])
    messages += (made for message in b.messages for made in _messages(message, parts))
    named = {"type": "function", "function": {"name": b.tool_choice.name}}
    form = b.output_config.format or b.output_format
    options = reasoning_options([b.output_config.effort], [b.thinking.budget_tokens], b.thinking.type == "disabled")
    options |= {name: getattr(b, name) for name in ("max_tokens", "temperature", "top_p", "top_k", "seed")} | {
        "stop": b.stop_sequences,
        "tool_choice": {"any": "required", "tool": named}.get(b.tool_choice.type, b.tool_choice.type),
        "parallel_tool_calls": not b.tool_choice.disable_parallel_tool_use,
        "response_format": form and {"type": "json_schema", "json_schema": {"schema": form.json_schema}},
    }
    style = {
        "thinking": b.thinking.display != "omitted",
        "continues": messages[-1:] and messages[-1]["role"] == "assistant",
    }
    return Request(messages, list(map(_tool, b.tools)), options, b.model, b.stream, style)


def _tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise InputError(f"The tool {tool['type']!r:.60} is one of Anthropic's own. Give tools with an input_schema.")
    description = tool.get("description") or ""
    if examples := tool.get("input_examples"):
        description = f"{description}\n\nExample inputs: {json.dumps(examples, ensure_ascii=False)}"
    fields = {"name": tool.get("name"), "parameters": tool.get("input_schema"), "strict": tool.get("strict")}
    return fields | {"description": description}


def _blocks(content: object) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _messages(message: Json, parts: Parts) -> list[Json]:
    """Each result of a tool is a message of its own, and they come first."""
    role, results, content, calls, thoughts = message.get("role"), [], [], [], []
    if role not in ("user", "assistant", "system"):
        raise InputError(f"A message has the role {role!r:.40}. Use user, assistant or system.")
    for block in _blocks(message.get("content")):
        match role, block:
            case "user", {"type": "tool_result", "tool_use_id": call}:
                result = [parts.text("Error: ")] * bool(block.get("is_error"))
                result += (_part(inner, parts) for inner in _blocks(block.get("content") or ""))
                results.append({"role": "tool", "tool_call_id": call, "content": parts.paragraphs(result)})
            case "assistant", {"type": "tool_use", "id": call, "name": name, "input": dict(arguments)}:
                calls.append({"id": call, "name": name, "arguments": arguments})
            case "assistant", {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case "assistant", {"type": "redacted_thinking"}:
                pass  # another model's, and encrypted
            case _:
                content.append(_part(block, parts))
    if role == "system":
        return parts.system(content)
    own = {"content": parts.paragraphs(content), "reasoning_content": "\n\n".join(thoughts), "tool_calls": calls}
    return results if results and not content else [*results, {"role": role, **own}]


def _part(block: object, parts: Parts) -> Part:
    match block:
        case {"type": "text", "text": text}:
            return parts.text(text)
        case {"type": "document", "citations": {"enabled": True}}:
            raise InputError("glimmer cannot honour a document's citations. Leave them out.")
        case {"type": "document", "source": {"type": "text", "data": str(text)}, **about}:
            return parts.text("".join(f"{about[key]}\n\n" for key in ("title", "context") if about.get(key)) + text)
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return parts.image(f"data:;base64,{data}")
        case {"type": "image"}:
            return parts.image(None)
    kind = block.get("type") if isinstance(block, dict) else block
    raise InputError(f"glimmer cannot take a block of type {kind!r:.40} in this form or place. Send text or an image.")


def error(refusal: Refusal) -> Json:
    kind = ERROR_TYPES.get(refusal.status, "api_error" if refusal.status >= 500 else "invalid_request_error")
    over = refusal.overflow  # Claude Code compacts its history when it reads these words
    message = f"prompt is too long: {over.tokens} tokens > {over.context} maximum" if over else str(refusal)
    return {"type": "error", "error": {"type": kind, "message": message}}


def failure(refusal: Refusal) -> str:
    return sent(error(refusal), "error")


class Message:
    def __init__(self, reply_context: ReplyContext) -> None:
        self._occasion = reply_context
        self._blocks: list[Json] = []
        self._message: Json = {
            "id": f"msg_{reply_context.key}",
            "type": "message",
            "role": "assistant",
            "model": reply_context.model,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(0, 0),  # what is cached is not known until its turn comes
        }

    def opening(self) -> str:
        return _event("message_start", message=self._message)

    def write(self, event: Event) -> Iterator[str]:
        match event:
            case Reasoning(text):
                yield from self._extend("thinking", text * self._occasion.style["thinking"])
            case Content(text):
                yield from self._extend("text", text)
            case ToolCall(name, arguments):
                own_id = call_id("toolu", self._occasion.key, len(self._blocks))
                yield from self._open({"type": "tool_use", "id": own_id, "name": name, "input": {}})
                self._blocks[-1]["input"] = arguments
                yield self._delta(type="input_json_delta", partial_json=json.dumps(arguments, ensure_ascii=False))
            case Finished():
                yield from self._finish(event)

    def whole(self) -> Json:
        return self._message

    def _extend(self, kind: str, text: str) -> Iterator[str]:
        if not self._blocks or self._blocks[-1]["type"] != kind:
            yield from self._open({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
        if text:
            self._blocks[-1][kind] += text
            yield self._delta(**{"type": f"{kind}_delta", kind: text})

    def _open(self, block: Json) -> Iterator[str]:
        yield from self._close()
        self._blocks.append(block)
        yield _event("content_block_start", index=len(self._blocks) - 1, content_block=block)

    def _close(self) -> Iterator[str]:
        if self._blocks and self._blocks[-1]["type"] == "thinking":
            self._blocks[-1]["signature"] = SIGNATURE
            yield self._delta(type="signature_delta", signature=SIGNATURE)
        if self._blocks:
            yield _event("content_block_stop", index=len(self._blocks) - 1)

    def _delta(self, **delta: str) -> str:
        return _event("content_block_delta", index=len(self._blocks) - 1, delta=delta)

    def _finish(self, finished: Finished) -> Iterator[str]:
        reply, used = finished.reply, finished.reply.usage
        full = used.prompt_tokens + used.completion_tokens >= self._occasion.context
        reason = {
            "stop": "stop_sequence" if finished.stop_string else "end_turn",
            "length": "model_context_window_exceeded" if full else "max_tokens",
            "tool_calls": "tool_use",
        }[reply.finish_reason]
        ending = {"stop_reason": reason, "stop_sequence": finished.stop_string}
        self._message |= ending | {"usage": self._usage(used.cached_tokens, used.completion_tokens)}
        yield from self._close()
        yield _event("message_delta", delta=ending, usage=self._message["usage"])
        yield _event("message_stop")

    def _usage(self, cached: int, output: int) -> Json:
        counts = {"input_tokens": self._occasion.prompt_tokens - cached, "output_tokens": output}
        return counts | {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}


def writer(reply_context: ReplyContext) -> Message:
    return Message(reply_context)


def _event(kind: str, **fields: Any) -> str:
    return sent({"type": kind, **fields}, kind)
