"""Anthropic's Messages API."""

from collections.abc import Mapping

from fastapi import APIRouter, Response

from glimmer_local.server.dialects.anthropic.request import read_request
from glimmer_local.server.dialects.anthropic.writer import MessageWriter, error_body
from glimmer_local.server.dialects.protocol import EVENT_STREAM, ReplyContext, RouteContext

__all__ = ["STREAM_TYPE", "claims", "error_body", "make_router", "make_writer"]

STREAM_TYPE = EVENT_STREAM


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


def make_writer(context: ReplyContext) -> MessageWriter:
    return MessageWriter(context)
