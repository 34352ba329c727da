"""OpenAI's chat completions, with the fields that llama.cpp, vLLM and OpenRouter have added."""

from collections.abc import Mapping

from fastapi import APIRouter, Response

from glimmer_local.server.dialects import models
from glimmer_local.server.dialects.openai.request import read_request
from glimmer_local.server.dialects.openai.writer import CompletionWriter, error_body
from glimmer_local.server.dialects.protocol import EVENT_STREAM, ReplyContext, RouteContext

__all__ = ["STREAM_TYPE", "claims", "error_body", "make_router", "make_writer"]

STREAM_TYPE = EVENT_STREAM


def make_router(context: RouteContext) -> APIRouter:
    router = models.make_router(context.model)

    @router.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return context.exchange(read_request)

    return router


def claims(path: str, headers: Mapping[str, str]) -> bool:
    """Most clients can read an error in this shape."""
    return True


def make_writer(context: ReplyContext) -> CompletionWriter:
    return CompletionWriter(context)
