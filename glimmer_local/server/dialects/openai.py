"""OpenAI's chat completions, with the fields that llama.cpp, vLLM and OpenRouter have added."""

import json
import time
from typing import Annotated, Any, Literal

from pydantic import Field

from glimmer_local.errors import InputError
from glimmer_local.events import Content, Event, Finished, Reasoning, Reply, Token, ToolCall
from glimmer_local.server.dialects.fields import Count, Effort, Fields, Probability, Seed, reasoning_options
from glimmer_local.server.dialects.parts import ImageParts, Part, separate_texts, system_messages, text_part
from glimmer_local.server.dialects.protocol import Json, ReplyContext, server_sent_event
from glimmer_local.server.errors import ApiError
from glimmer_local.server.reasoning_cache import make_call_id
from glimmer_local.server.request import ReplyStyle, Request

KEEP_ALIVE = ": keep-alive\n\n"
DONE = "data: [DONE]\n\n"
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
MAX_TOP_LOGPROBS = 20
LOWEST_LOGPROB = -9999.0  # this stands for minus infinity, which JSON cannot hold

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
    max_tokens: Annotated[int, Field(ge=-1)] = -1  # llama.cpp writes -1 for no limit
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Probability | None = None
    seed: Seed | None = None
    stop: Any = ()
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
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
    # These are honoured only at the value that changes nothing.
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


def read_request(body: object) -> Request:
    fields = Body.read(body)
    options = _read_options(fields)
    images = ImageParts()
    messages = []
    for message in fields.messages:
        messages += _read_message(message, images)
    style = ReplyStyle(
        show_reasoning=not fields.reasoning.exclude,
        stream_usage=fields.stream_options.include_usage,
        top_logprobs=fields.top_logprobs if fields.logprobs else None,
    )
    return Request(messages, fields.tools, options, fields.model, fields.stream, style)


def _read_options(fields: Body) -> dict[str, Any]:
    if fields.top_logprobs and not fields.logprobs:
        raise InputError("top_logprobs needs logprobs. Set it to true.")
    if fields.max_tokens == 0:
        raise InputError("max_tokens must be 1 or more. Leave it out for no limit.")
    limits = [limit for limit in (fields.max_completion_tokens, fields.max_tokens) if limit is not None and limit > 0]
    stop = fields.stop or ()
    if isinstance(stop, list):
        stop = [string for string in stop if string != ""]
    return _read_reasoning(fields) | {
        "max_tokens": min(limits, default=None),
        "temperature": fields.temperature,
        "top_p": fields.top_p,
        "top_k": 0 if fields.top_k == -1 else fields.top_k,  # vLLM writes -1 for no limit
        "min_p": fields.min_p,
        "seed": fields.seed,
        "stop": stop,
        "logprobs": max(fields.top_logprobs, 1) if fields.logprobs else 0,
        "tool_choice": fields.tool_choice,
        "parallel_tool_calls": fields.parallel_tool_calls,
        "response_format": fields.response_format,
        "current_date": fields.chat_template_kwargs.current_date,
    }


def _read_reasoning(fields: Body) -> dict[str, Any]:
    """Each server that speaks this API has its own spelling for reasoning, and clients use them all."""
    template = fields.chat_template_kwargs
    efforts = [fields.reasoning_effort, fields.reasoning.effort, template.reasoning_strength, template.reasoning_effort]
    budgets = [
        fields.thinking_budget,
        fields.thinking_budget_tokens,
        fields.thinking_token_budget,
        fields.thinking.budget_tokens,
        fields.reasoning.max_tokens,
        template.thinking_budget,
    ]
    switches = [
        fields.reasoning.enabled,
        fields.thinking.type != "disabled",
        template.enable_thinking,
        template.thinking,
    ]
    return reasoning_options(efforts, budgets, disabled=not all(switches))


def _read_message(message: Json, images: ImageParts) -> list[Json]:
    """The message as a list of one, or of none if it is an empty system message."""
    for key in ("function_call", "audio", "images"):
        if message.get(key):
            raise InputError(f"glimmer cannot honour {key} in a message. Use tool_calls and image_url parts.")
    if message.get("prefix") or message.get("partial"):
        raise InputError("glimmer cannot continue an assistant's message. End with the user's.")
    content = message.get("content") or message.get("refusal") or ""
    parts = [_read_part(part, images) for part in content] if isinstance(content, list) else [text_part(content)]
    if message.get("role") in ("system", "developer"):
        return system_messages(parts)
    return [message | {"content": separate_texts(parts)}]


def _read_part(part: object, images: ImageParts) -> Part:
    match part:
        case {"type": "text", "text": text} | {"type": "refusal", "refusal": text}:
            return text_part(text)
        case {"type": "image_url", "image_url": {"url": url}} | {"type": "image_url", "image_url": url}:
            return images.make(url)
    kind = part.get("type") if isinstance(part, dict) else part
    raise InputError(f"glimmer cannot take a content part of type {kind!r:.40}. Send text and image_url parts.")


def error_body(error: ApiError) -> Json:
    default_type = "server_error" if error.status >= 500 else "invalid_request_error"
    details = {"message": str(error), "type": ERROR_TYPES.get(error.status, default_type), "param": None, "code": None}
    if overflow := error.overflow:  # clients look for these words
        message = (
            f"This model's maximum context length is {overflow.context} tokens. However, your messages resulted in "
            f"{overflow.tokens} tokens, and the reply needs room too. Please reduce the length of the messages."
        )
        details |= {"message": message, "param": "messages", "code": "context_length_exceeded"}
    return {"error": details}


def error_event(error: ApiError) -> str:
    return server_sent_event(error_body(error))


class CompletionWriter:
    def __init__(self, context: ReplyContext) -> None:
        self._reply_id = context.reply_id
        self._style = context.request.style
        self._token_bytes = context.model.token_bytes
        self._envelope = {
            "id": f"chatcmpl-{context.reply_id}",
            "created": int(time.time()),
            "model": context.model_name,
        }
        self._calls: list[Json] = []
        self._logprobs: list[Json] = []  # one for each token of the answer
        self._logprobs_sent = 0
        self._reasoning_tokens = 0
        self._body: Json = {}

    def start(self) -> str:
        return self._chunk({"role": "assistant", "content": ""})

    def write(self, event: Event) -> str:
        match event:
            case Token(channel="reasoning"):
                self._reasoning_tokens += 1
            case Token(channel="content", logprob=float(logprob)):
                likeliest = event.likeliest[: self._style.top_logprobs]
                entry = self._logprob_entry(event.id, logprob)
                entry["top_logprobs"] = [self._logprob_entry(*alternative) for alternative in likeliest]
                self._logprobs.append(entry)
            case Reasoning(text) if self._style.show_reasoning:
                return self._chunk({"reasoning_content": text, "reasoning": text})
            case Content(text):
                return self._chunk({"content": text})
            case ToolCall():
                return self._write_call(event)
            case Finished(reply):
                return self._finish(reply)
        return ""

    def body(self) -> Json:
        return self._body

    def _write_call(self, call: ToolCall) -> str:
        index = len(self._calls)
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        entry = {"id": make_call_id("call", self._reply_id, index), "type": "function", "function": function}
        self._calls.append(entry)
        return self._chunk({"tool_calls": [{"index": index, **entry}]})

    def _finish(self, reply: Reply) -> str:
        usage = self._usage(reply)
        choice = {
            "index": 0,
            "message": self._message(reply),
            "logprobs": None if self._style.top_logprobs is None else {"content": self._logprobs, "refusal": None},
            "finish_reason": reply.finish_reason,
        }
        self._body = self._envelope | {"object": "chat.completion", "choices": [choice], "usage": usage}

        text = self._chunk({}, reply.finish_reason)
        if self._style.stream_usage:
            text += self._event(choices=[], usage=usage)
        return text + DONE

    def _message(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.content, "refusal": None}
        if reply.reasoning and self._style.show_reasoning:
            message |= {"reasoning_content": reply.reasoning, "reasoning": reply.reasoning}
        if self._calls:
            message |= {"content": reply.content or None, "tool_calls": self._calls}
        return message

    def _usage(self, reply: Reply) -> Json:
        usage = reply.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> str:
        """A chunk also carries the log probabilities of the tokens since the last one."""
        unsent = self._logprobs[self._logprobs_sent :]
        self._logprobs_sent = len(self._logprobs)
        logprobs = {"content": unsent, "refusal": None} if unsent else None
        return self._event(choices=[{"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}])

    def _event(self, **fields: Any) -> str:
        return server_sent_event(self._envelope | {"object": "chat.completion.chunk", **fields})

    def _logprob_entry(self, token: int, logprob: float) -> Json:
        data = self._token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": max(logprob, LOWEST_LOGPROB), "bytes": list(data)}


def make_writer(context: ReplyContext) -> CompletionWriter:
    return CompletionWriter(context)
