"""Ollama's API, without the routes that manage models."""

from collections.abc import Mapping

from fastapi import APIRouter, Response

from glimmer_local.server.dialects.ollama import models
from glimmer_local.server.dialects.ollama.request import read_chat, read_generate
from glimmer_local.server.dialects.ollama.writer import OllamaWriter
from glimmer_local.server.dialects.protocol import Json, ReplyContext, RouteContext
from glimmer_local.server.errors import ApiError

STREAM_TYPE = "application/x-ndjson"


def make_router(context: RouteContext) -> APIRouter:
    router = models.make_router(context.model)

    @router.post("/api/chat")
    async def chat() -> Response:
        return context.exchange(read_chat)

    @router.post("/api/generate")
    async def generate() -> Response:
        return context.exchange(read_generate)

    return router


def claims(path: str, headers: Mapping[str, str]) -> bool:
    return path.startswith("/api/")


def make_writer(context: ReplyContext) -> OllamaWriter:
    return OllamaWriter(context)


def error_body(error: ApiError) -> Json:
    return {"error": str(error)}
