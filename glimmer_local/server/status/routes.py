"""The routes that belong to no dialect."""

import time
from typing import Any

from fastapi import APIRouter

from glimmer_local.engine.model import Model
from glimmer_local.server.queue import RequestQueue

Json = dict[str, Any]

OPEN_PATHS = ("/health",)  # These need no key.


def make_router(model: Model, name: str, queue: RequestQueue) -> APIRouter:
    router = APIRouter()
    started = int(time.time())

    @router.get("/v1/stats")
    async def stats() -> Json:
        return {"model": name, "uptime_s": int(time.time()) - started} | _gather_stats(model, queue)

    @router.get("/health")
    @router.head("/health")
    async def health() -> Json:
        return {"status": "ok"}

    return router


def _gather_stats(model: Model, queue: RequestQueue) -> Json:
    abilities = model.abilities
    used_bytes = model.used_bytes
    totals = queue.totals
    return {
        "loaded": model.loaded,
        "modalities": ["text", "image"] if abilities["image"] else ["text"],
        "reasoning": abilities["reasoning"],
        "tools": abilities["tools"],
        "plan": model.plan.to_json(),
        "memory": {
            "budget_bytes": model.budget_bytes,
            "used_bytes": used_bytes,
            "resident_bytes": model.resident_bytes,
            "peak_bytes": max(used_bytes, model.peak_bytes),
        },
        "cache": {
            "context": model.context,
            "held_tokens": model.cached_tokens,
            "prompt_tokens": totals["prompt_tokens"],
            "cached_tokens": totals["cached_tokens"],
            "image_tokens": totals["image_tokens"],
            "completion_tokens": totals["completion_tokens"],
        },
        "draft": {
            "drafter": model.plan.settings["draft"],
            "parked": model.drafter_is_parked,
            "proposed": totals["proposed"],
            "accepted": totals["accepted"],
            "passes": totals["passes"],
        },
        "requests": {
            "running": int(queue.is_busy),
            "waiting": queue.waiting,
            "queue": queue.max_waiting,
            "finished": totals["finished"],
            "cancelled": totals["cancelled"],
        },
    }
