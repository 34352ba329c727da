"""The routes."""

import time
from datetime import UTC, datetime

from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from glimmer_local.server.dialects import anthropic, openai
from glimmer_local.server.dialects.protocol import Dialect, Json, Refusal
from glimmer_local.server.exchange import Exchange, refusing
from glimmer_local.server.guard import Guard
from glimmer_local.server.queue import RequestQueue


def make_app(line: RequestQueue, guard: Guard, name: str) -> FastAPI:
    async def admit(request: Request) -> None:
        guard.check(request.headers, needs_key=request.url.path != "/health")

    app, started = FastAPI(openapi_url=None, dependencies=[Depends(admit)]), int(time.time())
    if guard.origins:
        app.add_middleware(CORSMiddleware, allow_origins=guard.origins, allow_methods=["*"], allow_headers=["*"])

    def described(model_id: str) -> Json:
        """In both dialects at once."""
        when, context = datetime.fromtimestamp(started, UTC).isoformat(), line.model.context
        theirs = {"type": "model", "display_name": name, "created_at": when, "lifecycle": "active"}
        lengths = {"max_input_tokens": context, "max_tokens": context, "context_length": context}
        return {"id": model_id, "object": "model", "created": started, "owned_by": "glimmer"} | theirs | lengths

    @app.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return Exchange(line, openai, name)

    @app.post("/v1/messages")
    async def messages() -> Response:
        return Exchange(line, anthropic, name)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens() -> Response:
        return Exchange(line, anthropic, name, generates=False)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [described(name)], "has_more": False, "first_id": name, "last_id": name}

    @app.get("/v1/models/{model_id:path}")
    async def model(model_id: str) -> Json:
        return described(model_id)

    @app.get("/v1/stats")
    async def stats() -> Json:
        return {"model": name, "uptime_s": int(time.time()) - started} | _stats(line)

    @app.get("/health")
    @app.head("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.exception_handler(Refusal)
    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: Refusal | HTTPException) -> Response:
        path = request.url.path
        dialect: Dialect = anthropic if "anthropic-version" in request.headers or "/messages" in path else openai
        if isinstance(error, HTTPException):
            routes = "Chat is a POST to /v1/chat/completions or /v1/messages."
            error = Refusal(error.status_code, f"There is no {request.method} {path[:200]}. {routes}")
        return refusing(dialect, error)

    return app


def _stats(line: RequestQueue) -> Json:
    model, totals, abilities, running = line.model, line.totals, line.model.abilities, line.running is not None
    used, waiting = model.used_bytes, sum(job.generates for job in line.jobs - {line.running})
    return {
        "modalities": ["text", *["image"] * abilities["image"]],
        "reasoning": abilities["reasoning"],
        "tools": abilities["tools"],
        "plan": model.plan.to_json(),
        "memory": {
            "budget_bytes": model.budget_bytes,
            "used_bytes": used,
            "resident_bytes": model.resident_bytes,
            "peak_bytes": max(used, model.peak_bytes),
        },
        "cache": {"context": model.context, "held_tokens": model.cached_tokens}
        | {key: totals[key] for key in ("prompt_tokens", "cached_tokens", "image_tokens", "completion_tokens")},
        "draft": {"drafter": model.plan.settings["draft"], "parked": model.drafter_is_parked}
        | {key: totals[key] for key in ("proposed", "accepted", "passes")},
        "requests": {"running": int(running), "waiting": waiting, "queue": line.places}
        | {key: totals[key] for key in ("finished", "cancelled")},
    }
