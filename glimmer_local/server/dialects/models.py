"""`/v1/models`, which is a route of both OpenAI's API and Anthropic's."""

from datetime import UTC, datetime

from fastapi import APIRouter

from glimmer_local.server.dialects.protocol import Json, ServedModel


def make_router(model: ServedModel) -> APIRouter:
    router = APIRouter()

    @router.get("/v1/models")
    async def list_models() -> Json:
        names = model.names
        models = [_describe_model(name, model) for name in names]
        return {"object": "list", "data": models, "has_more": False, "first_id": names[0], "last_id": names[-1]}

    @router.get("/v1/models/{model_id:path}")
    async def retrieve_model(model_id: str) -> Json:
        return _describe_model(model_id, model)

    return router


def _describe_model(model_id: str, model: ServedModel) -> Json:
    """The two APIs share this route, so the object has the fields of both."""
    return {
        "id": model_id,
        # OpenAI's fields.
        "object": "model",
        "created": model.started,
        "owned_by": "glimmer",
        # Anthropic's fields.
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(model.started, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": model.context,
        "max_tokens": model.context,
        # OpenRouter's field.
        "context_length": model.context,
    }
