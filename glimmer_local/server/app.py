"""The server's routes."""

import time
from datetime import UTC, datetime

from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from glimmer_local.engine.model import Model
from glimmer_local.server.dialects import anthropic, openai
from glimmer_local.server.dialects.protocol import Dialect, Json, ServedModel
from glimmer_local.server.errors import ApiError
from glimmer_local.server.exchange import Backend, Exchange, error_response
from glimmer_local.server.guard import Guard
from glimmer_local.server.queue import RequestQueue
from glimmer_local.server.status import routes as status
from glimmer_local.server.uploads import Uploads


def make_app(model: Model, name: str, queue: RequestQueue, uploads: Uploads, guard: Guard) -> FastAPI:
    served = ServedModel(name, model.context, model.token_bytes)
    backend = Backend(served, queue, uploads)
    started = int(time.time())

    async def admit(request: Request) -> None:
        # `request.url` is put together from the Host header, so a client could make its path anything.
        guard.check(request.headers, needs_key=request.scope["path"] not in status.OPEN_PATHS)

    app = FastAPI(openapi_url=None, dependencies=[Depends(admit)])
    if guard.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=guard.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )

    @app.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return Exchange(backend, openai)

    @app.post("/v1/messages")
    async def messages() -> Response:
        return Exchange(backend, anthropic)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens() -> Response:
        return Exchange(backend, anthropic, generates=False)

    @app.get("/v1/models")
    async def list_models() -> Json:
        models = [_describe_model(name, served, started)]
        return {"object": "list", "data": models, "has_more": False, "first_id": name, "last_id": name}

    @app.get("/v1/models/{model_id:path}")
    async def retrieve_model(model_id: str) -> Json:
        return _describe_model(model_id, served, started)

    app.include_router(status.make_router(model, name, queue))

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error_response(request.scope, _guess_dialect(request), error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = (
            f"There is no {request.method} {request.scope['path']:.200}. "
            "Chat is a POST to /v1/chat/completions or /v1/messages."
        )
        return error_response(request.scope, _guess_dialect(request), ApiError(error.status_code, message))

    return app


def _guess_dialect(request: Request) -> Dialect:
    if "anthropic-version" in request.headers or "/messages" in request.scope["path"]:
        return anthropic
    return openai


def _describe_model(model_id: str, model: ServedModel, created: int) -> Json:
    """The two APIs share this route, so the object has the fields of both."""
    return {
        "id": model_id,
        # OpenAI's fields.
        "object": "model",
        "created": created,
        "owned_by": "glimmer",
        # Anthropic's fields.
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": model.context,
        "max_tokens": model.context,
        # OpenRouter's field.
        "context_length": model.context,
    }
