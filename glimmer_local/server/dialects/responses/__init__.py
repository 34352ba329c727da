"""OpenAI's Responses API, without its stored conversations."""

from collections.abc import Mapping

from fastapi import APIRouter, Response

from glimmer_local.server.dialects import openai
from glimmer_local.server.dialects.protocol import EVENT_STREAM, Json, ReplyContext, RouteContext
from glimmer_local.server.dialects.responses.request import read_request
from glimmer_local.server.dialects.responses.writer import ResponseWriter
from glimmer_local.server.errors import ApiError

STREAM_TYPE = EVENT_STREAM


def make_router(context: RouteContext) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/responses")
    async def responses() -> Response:
        return context.exchange(read_request)

    @router.post("/v1/responses/input_tokens")
    async def input_tokens() -> Response:
        return context.exchange(read_request, count=_write_count)

    return router


def claims(path: str, headers: Mapping[str, str]) -> bool:
    return path.startswith("/v1/responses")


def make_writer(context: ReplyContext) -> ResponseWriter:
    return ResponseWriter(context)


def error_body(error: ApiError) -> Json:
    return openai.error_body(error, prompt_field="input")


def _write_count(tokens: int) -> Json:
    return {"object": "response.input_tokens", "input_tokens": tokens}
