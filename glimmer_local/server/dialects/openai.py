"""OpenAI's chat completions, with the fields that llama.cpp, vLLM and OpenRouter have added."""

import json
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from glimmer_local.errors import InputError
from glimmer_local.events import Content, Event, Finished, Reasoning, Token, ToolCall
from glimmer_local.server.dialects.protocol import Json, Refusal, ReplyContext, sent
from glimmer_local.server.reasoning_cache import call_id
from glimmer_local.server.request import (
    MAX_LOGPROBS,
    Count,
    Effort,
    Fields,
    Part,
    Parts,
    Request,
    Share,
    reasoning_options,
)

KEEP_ALIVE = ": keep-alive\n\n"
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
Zero = Annotated[float, Field(ge=0, le=0)]
One = Annotated[float, Field(ge=1, le=1)]


class TemplateFields(Fields):
    reasoning_strength: Effort | None = None
    reasoning_effort: Effort | None = None
    enable_thinking: bool = True
    thinking: bool = True
    thinking_budget: Count | None = None
    current_date: str | None = None


class ReasoningFields(Fields):
    effort: Effort | None = None
    max_tokens: Count | None = None
    enabled: bool = True
    exclude: bool = False


class ThinkingFields(Fields):
    type: Literal["enabled", "adaptive", "disabled"] = "enabled"
    budget_tokens: Count | None = None


class StreamFields(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(Fields):
    messages: list[dict[str, Any]]
    model: str | None = None
    stream: bool = False
    stream_options: StreamFields = StreamFields()
    max_tokens: Annotated[int, Field(ge=-1)] = -1  # llama.cpp's word for no limit
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Share | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Any = ()
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    tools: list[Any] | None = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] | None = None
    reasoning_effort: Effort | None = None
    reasoning: ReasoningFields = ReasoningFields()
    thinking: ThinkingFields = ThinkingFields()
    chat_template_kwargs: TemplateFields = TemplateFields()
    thinking_budget: Count | None = None
    thinking_budget_tokens: Count | None = None
    thinking_token_budget: Count | None = None
    # Honoured only at the value that changes nothing.
    n: Literal[1] = 1
    frequency_penalty: Zero = 0
    presence_penalty: Zero = 0
    repetition_penalty: One = 1
    repeat_penalty: One = 1
    logit_bias: Annotated[dict[str, Any], Field(max_length=0)] = {}
    modalities: list[Literal["text"]] = []
    verbosity: Literal["medium"] = "medium"
    store: Literal[False] = False
    # These label or route a request, and have no bearing on its reply.
    user: Any = None
    metadata: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None


def read(body: object) -> Request:
    b, parts = Body.read(body), Parts()
    if b.top_logprobs and not b.logprobs:
        raise InputError("top_logprobs needs logprobs. Set it to true.")
    if b.max_tokens == 0:
        raise InputError("max_tokens must be 1 or more. Leave it out for no limit.")
    template = b.chat_template_kwargs
    switches = (b.reasoning.enabled, template.enable_thinking, template.thinking, b.thinking.type != "disabled")
    options = reasoning_options(
        [b.reasoning_effort, b.reasoning.effort, template.reasoning_strength, template.reasoning_effort],
        [b.thinking_budget, b.thinking_budget_tokens, b.thinking_token_budget, b.thinking.budget_tokens,
         b.reasoning.max_tokens, template.thinking_budget],
        off=not all(switches),
    )  # fmt: skip
    same = ("temperature", "top_p", "min_p", "seed", "tool_choice", "parallel_tool_calls", "response_format")
    options |= {name: getattr(b, name) for name in same} | {
        "max_tokens": min(
            (most for most in (b.max_completion_tokens, b.max_tokens) if most and most > 0), default=None
        ),
        "stop": [one for one in b.stop if one != ""] if isinstance(b.stop, list) else b.stop or (),
        "top_k": b.top_k and max(b.top_k, 0),
        "logprobs": max(b.top_logprobs, int(b.logprobs)),
        "current_date": template.current_date,
    }
    messages = [kept for message in b.messages for kept in _message(message, parts)]
    style = {"usage": b.stream_options.include_usage, "top_logprobs": b.top_logprobs if b.logprobs else None}
    return Request(messages, b.tools, options, b.model, b.stream, style | {"reasoning": not b.reasoning.exclude})


def _message(message: Json, parts: Parts) -> list[Json]:
    if unknown := [key for key in ("function_call", "audio", "images") if message.get(key)]:
        raise InputError(f"glimmer cannot honour {unknown[0]} in a message. Use tool_calls and image_url parts.")
    if message.get("prefix") or message.get("partial"):
        raise InputError("glimmer cannot continue an assistant's message. End with the user's.")
    content = message.get("content") or message.get("refusal") or ""
    listed = [_part(part, parts) for part in content] if isinstance(content, list) else [parts.text(content)]
    if message.get("role") in ("system", "developer"):
        return parts.system(listed)
    return [message | {"content": parts.paragraphs(listed)}]


def _part(part: object, parts: Parts) -> Part:
    match part:
        case {"type": "text", "text": text} | {"type": "refusal", "refusal": text}:
            return parts.text(text)
        case {"type": "image_url", "image_url": {"url": url}} | {"type": "image_url", "image_url": url}:
            return parts.image(url)
    kind = part.get("type") if isinstance(part, dict) else part
    raise InputError(f"glimmer cannot take a content part of type {kind!r:.40}. Send text and image_url parts.")


def error(refusal: Refusal) -> Json:
    kind = ERROR_TYPES.get(refusal.status, "server_error" if refusal.status >= 500 else "invalid_request_error")
    fields = {"message": str(refusal), "type": kind, "param": None, "code": None}
    if over := refusal.overflow:  # clients look for these words
        message = (
            f"This model's maximum context length is {over.context} tokens. However, your messages resulted in "
            f"{over.tokens} tokens, and the reply needs room too. Please reduce the length of the messages."
        )
        fields |= {"message": message, "param": "messages", "code": "context_length_exceeded"}
    return {"error": fields}


def failure(refusal: Refusal) -> str:
    return sent(error(refusal))


class Completion:
    def __init__(self, reply_context: ReplyContext) -> None:
        self._occasion, self._top = reply_context, reply_context.style["top_logprobs"]
        self._head = {"id": f"chatcmpl-{reply_context.key}", "created": int(time.time()), "model": reply_context.model}
        self._calls: list[Json] = []
        self._logprobs: list[Json] = []  # of the answer's tokens
        self._streamed = self._reasoning_tokens = 0
        self._whole: Json = {}

    def opening(self) -> str:
        return self._chunk({"role": "assistant", "content": ""})

    def write(self, event: Event) -> Iterator[str]:
        match event:
            case Token(channel="reasoning"):
                self._reasoning_tokens += 1
            case Token(channel="content", logprob=float(own)):
                likeliest = [self._logprob(*pair) for pair in event.likeliest[: self._top]]
                self._logprobs.append(self._logprob(event.id, own) | {"top_logprobs": likeliest})
            case Reasoning(text) if self._occasion.style["reasoning"]:
                yield self._chunk({"reasoning_content": text, "reasoning": text})
            case Content(text):
                yield self._chunk({"content": text})
            case ToolCall(name, arguments):
                function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
                own_id = call_id("call", self._occasion.key, len(self._calls))
                self._calls.append({"id": own_id, "type": "function", "function": function})
                yield self._chunk({"tool_calls": [{"index": len(self._calls) - 1, **self._calls[-1]}]})
            case Finished():
                yield from self._finish(event)

    def whole(self) -> Json:
        return self._whole

    def _finish(self, finished: Finished) -> Iterator[str]:
        reply, used = finished.reply, finished.reply.usage
        usage = {
            "prompt_tokens": used.prompt_tokens,
            "completion_tokens": used.completion_tokens,
            "total_tokens": used.prompt_tokens + used.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": used.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }
        message = {"role": "assistant", "content": reply.content or (None if self._calls else ""), "refusal": None}
        reasoning = reply.reasoning * self._occasion.style["reasoning"]
        extras = dict(reasoning_content=reasoning, reasoning=reasoning, tool_calls=self._calls)
        choice = {
            "index": 0,
            "message": message | {key: value for key, value in extras.items() if value},
            "logprobs": None if self._top is None else {"content": self._logprobs, "refusal": None},
            "finish_reason": reply.finish_reason,
        }
        self._whole = self._head | {"object": "chat.completion", "choices": [choice], "usage": usage}
        yield self._chunk({}, reply.finish_reason)
        if self._occasion.style["usage"]:
            yield sent(self._head | {"object": "chat.completion.chunk", "choices": [], "usage": usage})
        yield "data: [DONE]\n\n"

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> str:
        new, self._streamed = self._logprobs[self._streamed :], len(self._logprobs)
        logprobs = {"content": new, "refusal": None} if new else None
        choice = {"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
        return sent(self._head | {"object": "chat.completion.chunk", "choices": [choice]})

    def _logprob(self, token: int, logprob: float) -> Json:
        data = self._occasion.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": max(logprob, -9999.0), "bytes": list(data)}


def writer(reply_context: ReplyContext) -> Completion:
    return Completion(reply_context)
