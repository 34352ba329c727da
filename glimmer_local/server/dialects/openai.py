"""OpenAI's chat completions, with the fields that llama.cpp, vLLM and OpenRouter have added."""

import json
import time
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from glimmer_local.errors import InputError
from glimmer_local.events import Content, Event, Finished, Reasoning, Reply, Token, ToolCall
from glimmer_local.server.dialects import models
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
from glimmer_local.server.dialects.logprobs import Logprobs, TopLogprobs, logprobs_option
from glimmer_local.server.dialects.parts import (
    Part,
    base64_part,
    limit_attachments,
    separate_texts,
    system_messages,
    text_part,
    unknown_part,
    unreadable_part,
    url_part,
)
from glimmer_local.server.dialects.protocol import EVENT_STREAM, Json, ReplyContext, RouteContext, server_sent_event
from glimmer_local.server.errors import ApiError
from glimmer_local.server.reasoning_cache import make_call_id
from glimmer_local.server.request import ReplyStyle, Request

STREAM_TYPE = EVENT_STREAM
KEEP_ALIVE = ": keep-alive\n\n"
DONE = "data: [DONE]\n\n"
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class TemplateFields(Fields):
    reasoning_strength: Effort | None = None
    reasoning_effort: Effort | None = None
    enable_thinking: bool = True
    thinking: bool = True
    thinking_budget: Count | None = None
    current_date: str | None = None

    UNSUPPORTED = dict.fromkeys(["bos_token", "knowledge_cutoff", "tool_namespace_descriptions"])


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

    HARMLESS = ("include_obfuscation",)


class Body(PenaltyFields):
    messages: list[Any]
    model: ModelName | None = None
    stream: bool = False
    stream_options: StreamFields = StreamFields()
    max_tokens: Annotated[int, Field(ge=-1)] = -1  # llama.cpp writes -1 for no limit
    n_predict: Annotated[int, Field(ge=-1)] = -1
    max_completion_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Probability | None = None
    seed: Seed | None = None
    stop: Any = ()
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None
    json_schema: dict[str, Any] | None = None
    reasoning_effort: Effort | None = None
    reasoning: ReasoningFields = ReasoningFields()
    thinking: ThinkingFields = ThinkingFields()
    chat_template_kwargs: TemplateFields = TemplateFields()
    thinking_budget: Count | None = None
    thinking_budget_tokens: Count | None = None
    thinking_token_budget: Count | None = None
    n: Literal[1] = 1
    modalities: ListOf[Literal["text"]] = []

    UNSUPPORTED = {
        # OpenAI's.
        "audio": None,
        "function_call": "none",
        "functions": [],
        "logit_bias": {},
        "moderation": None,
        "verbosity": "medium",
        "web_search_options": None,
        # llama.cpp's.
        "dry_multiplier": 0,
        "dynatemp_range": 0,
        "grammar": "",
        "ignore_eos": False,
        "lora": [],
        "mirostat": 0,
        "tfs_z": 1,
        "top_n_sigma": -1,
        "typical_p": 1,
        "xtc_probability": 0,
        # vLLM's and OpenRouter's.
        "add_generation_prompt": True,
        "allowed_token_ids": None,
        "bad_words": [],
        "best_of": 1,
        "chat_template": None,
        "continue_final_message": False,
        "documents": [],
        "echo": False,
        "guided_choice": None,
        "guided_grammar": None,
        "guided_json": None,
        "guided_regex": None,
        "min_tokens": 0,
        "stop_token_ids": [],
        "structured_outputs": None,
        "top_a": 0,
        "truncate_prompt_tokens": None,
        "use_beam_search": False,
    }
    HARMLESS = (
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    )


def make_router(context: RouteContext) -> APIRouter:
    router = models.make_router(context.model)

    @router.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return context.exchange(read_request)

    return router


def claims(path: str, headers: Mapping[str, str]) -> bool:
    """Most clients can read an error in this shape."""
    return True


def read_request(body: object) -> Request:
    fields, ignored = Body.read(body)
    tools, tool_choice = _allowed_tools(fields.tools, fields.tool_choice)
    options = _read_options(fields) | {"tool_choice": tool_choice}
    messages = [entry for message in fields.messages for entry in _read_message(message)]
    limit_attachments(messages)
    style = ReplyStyle(
        model=fields.model,
        stream=fields.stream,
        show_reasoning=not fields.reasoning.exclude,
        stream_usage=fields.stream_options.include_usage,
        top_logprobs=fields.top_logprobs if fields.logprobs else None,
    )
    last = fields.messages[-1] if fields.messages else None
    continues_assistant = isinstance(last, dict) and bool(last.get("prefix") or last.get("partial"))
    return Request(messages, tools, options, style, continues_assistant, ignored_fields=ignored)


def _allowed_tools(tools: list[Any] | None, choice: object) -> tuple[list[Any] | None, object]:
    """A choice of the type `allowed_tools` names some of the tools. The model is shown only those."""
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(allowed)}}:
            names = set(map(_tool_name, allowed))
            if unknown := names - set(map(_tool_name, tools or ())):
                raise InputError(f"allowed_tools names {unknown.pop()!r:.140}, which is not one of the tools.")
            return [tool for tool in tools or () if _tool_name(tool) in names], mode
    return tools, choice


def _tool_name(tool: object) -> str | None:
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return None


def _read_options(fields: Body) -> dict[str, Any]:
    if fields.top_logprobs and not fields.logprobs:
        raise InputError("top_logprobs needs logprobs. Set it to true.")
    limits = [fields.max_completion_tokens, fields.max_tokens, fields.n_predict]
    stop = fields.stop or ()
    if isinstance(stop, list):
        stop = [string for string in stop if string != ""]
    response_format = fields.response_format
    if response_format is None and fields.json_schema is not None:
        response_format = {"type": "json_schema", "json_schema": {"schema": fields.json_schema}}
    options = _read_reasoning(fields) | fields.penalty_options()
    return options | {
        "max_tokens": min((limit for limit in limits if limit is not None and limit >= 0), default=None),
        "temperature": fields.temperature,
        "top_p": fields.top_p,
        "top_k": 0 if fields.top_k == -1 else fields.top_k,  # vLLM writes -1 for no limit
        "min_p": fields.min_p,
        "seed": fields.seed,
        "stop": stop,
        "logprobs": logprobs_option(fields.top_logprobs if fields.logprobs else None),
        "parallel_tool_calls": fields.parallel_tool_calls,
        "response_format": response_format,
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


def _read_message(message: object) -> list[Json]:
    """The message as a list of one, or of none if it is an empty system message."""
    if not isinstance(message, dict):
        message = {"content": message}
    content = message.get("content")
    if content is None:
        content = message.get("refusal") or ""
    parts = [_read_part(part) for part in content] if isinstance(content, list) else [text_part(content)]
    if isinstance(images := message.get("images"), list):  # as Ollama's clients send them
        parts = [*map(base64_part, images), *parts]
    if message.get("audio"):
        parts.append(unreadable_part("glimmer cannot read a message's audio."))
    role = message.get("role")
    if role in ("system", "developer"):
        return system_messages(parts)

    calls = message.get("tool_calls") or [message.get("function_call")]  # The second is this API's older form.
    entry = {
        "role": "tool" if role == "function" else role,
        "content": separate_texts(parts),
        "reasoning_content": message.get("reasoning_content") or message.get("reasoning"),
        "tool_calls": [_read_call(call) for call in calls if call] if isinstance(calls, list) else calls,
        "tool_call_id": message.get("tool_call_id"),
        "name": message.get("name"),
    }
    return [entry]


def _read_call(call: object) -> object:
    match call:
        case {"type": "custom", "custom": {"name": name, "input": text}, **rest}:
            return {"id": rest.get("id"), "name": name, "arguments": {"input": text}}
    return call


def _read_part(part: object) -> Part:
    match part:
        case {"type": "text", "text": text} | {"type": "refusal", "refusal": text} | str(text):
            return text_part(text)
        case {"type": "image_url", "image_url": {"url": url}} | {"type": "image_url", "image_url": url}:
            return url_part(url)
        case {"type": "file", "file": {"file_data": data, **about}}:
            return base64_part(data, about.get("filename"))
    return unknown_part(part)


def error_body(error: ApiError, prompt_field: str = "messages") -> Json:
    default_type = "server_error" if error.status >= 500 else "invalid_request_error"
    details = {"message": str(error), "type": ERROR_TYPES.get(error.status, default_type), "param": None, "code": None}
    if overflow := error.overflow:  # clients look for these words
        message = error.explained(
            f"This model's maximum context length is {overflow.context} tokens. However, your messages resulted in "
            f"{overflow.tokens} tokens, and the reply needs room too. Please reduce the length of the messages"
        )
        details |= {"message": message, "param": prompt_field, "code": "context_length_exceeded"}
    return {"error": details}


class CompletionWriter:
    def __init__(self, context: ReplyContext) -> None:
        self._reply_id = context.reply_id
        self._style = context.style
        self._envelope = {
            "id": f"chatcmpl-{context.reply_id}",
            "created": int(time.time()),
            "model": context.model_name,
        }
        self._calls: list[Json] = []
        self._logprobs = Logprobs(context)
        self._reasoning_tokens = 0
        self._body: Json = {}

    def start(self) -> str:
        return self._chunk({"role": "assistant", "content": ""})

    def write(self, event: Event) -> str:
        match event:
            case Token(channel="reasoning"):
                self._reasoning_tokens += 1
            case Token():
                self._logprobs.add(event)
            case Reasoning(text) if self._style.show_reasoning:
                return self._chunk({"reasoning_content": text, "reasoning": text})
            case Content(text):
                return self._chunk({"content": text})
            case ToolCall():
                return self._write_call(event)
            case Finished(reply):
                return self._finish(reply)
        return ""

    def keep_alive(self) -> str:
        return KEEP_ALIVE

    def fail(self, error: ApiError) -> str:
        return server_sent_event(error_body(error))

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
        if self._style.stream:
            text = self._chunk({}, reply.finish_reason)
            if self._style.stream_usage:
                text += self._event(choices=[], usage=usage)
            return text + DONE

        logprobs = {"content": self._logprobs.take_lazily(), "refusal": None}
        choice = {
            "index": 0,
            "message": self._message(reply),
            "logprobs": None if self._style.top_logprobs is None else logprobs,
            "finish_reason": reply.finish_reason,
        }
        self._body = self._envelope | {"object": "chat.completion", "choices": [choice], "usage": usage}
        return ""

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
        if not self._style.stream:
            return ""
        unsent = self._logprobs.take()
        logprobs = {"content": unsent, "refusal": None} if unsent else None
        return self._event(choices=[{"index": 0, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}])

    def _event(self, **fields: Any) -> str:
        return server_sent_event(self._envelope | {"object": "chat.completion.chunk", **fields})


def make_writer(context: ReplyContext) -> CompletionWriter:
    return CompletionWriter(context)
