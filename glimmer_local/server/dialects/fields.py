"""What both dialects need to check a body's fields, and to turn them into the Python API's options."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from glimmer_local.errors import InputError
from glimmer_local.options import Strength

Count = Annotated[int, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]  # any 64-bit integer, signed or not
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Value = TypeVar("Value")

STRENGTH_OF_EFFORT: dict[Effort, Strength | Literal["none"]] = {
    "none": "none",
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "xhigh",
    "max": "xhigh",
}
# The largest budget of reasoning tokens that implies each strength. Any larger one implies "xhigh".
LARGEST_BUDGETS: dict[Strength, int] = {"low": 2048, "medium": 8192, "high": 32768}


class Fields(BaseModel):
    """An object in a body. A key that is not listed is refused, so that no option is silently ignored."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, given: object) -> object:
        """Typed clients write null for what is not set, and some write 1.0 for 1."""
        if not isinstance(given, dict):
            return given
        normalized = {}
        for key, value in given.items():
            if isinstance(value, float) and value.is_integer():
                normalized[key] = int(value)
            elif value is not None:
                normalized[key] = value
        return normalized

    @classmethod
    def read(cls, body: object) -> Self:
        if not isinstance(body, dict):
            raise InputError("The body must be a JSON object.")
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            path = ".".join(f"{step!s:.60}" for step in first["loc"])
            if first["type"] == "extra_forbidden":
                raise InputError(f"glimmer cannot honour {path}. Leave it out.") from None
            reason = first["msg"].replace("Input should be", "glimmer takes")
            raise InputError(f"{path}: {reason}.") from None


def reasoning_options(efforts: list[Effort | None], budgets: list[int | None], disabled: bool) -> dict[str, Any]:
    """The options `reasoning` and `max_reasoning_tokens`, from all the fields in which a dialect can give them."""
    strength = _require_agreement(STRENGTH_OF_EFFORT[effort] for effort in efforts if effort)
    budget = _require_agreement(budgets)
    if strength == "none":
        return {"reasoning": None, "max_reasoning_tokens": 0}
    if disabled:
        budget = 0  # the model then goes straight to its answer
    if strength is None and budget:
        strength = _strength_for_budget(budget)
    return {"reasoning": strength, "max_reasoning_tokens": budget}


def _strength_for_budget(budget: int) -> Strength:
    for strength, largest in LARGEST_BUDGETS.items():
        if budget <= largest:
            return strength
    return "xhigh"


def _require_agreement(values: Iterable[Value | None]) -> Value | None:
    """The one value that was given, however many times, or None if none was."""
    given = {value for value in values if value is not None}
    if len(given) > 1:
        both = " and ".join(sorted(map(str, given)))
        raise InputError(f"The request asks for reasoning of both {both}. Give one.")
    return given.pop() if given else None
