"""What refused work needed, and for what. Its message gives the total, and a profile keeps the parts."""

from typing import Any

from glimmer_local.errors import ContextError, DoesNotFitError


class BudgetError(DoesNotFitError):
    """Work that needs more memory than it can have."""

    def __init__(self, message: str, refusal: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.refusal = refusal


def memory_refusal(work: str, needed_by: dict[str, int], budget_bytes: int | None) -> dict[str, Any]:
    """`needed_by` has the bytes of everything that would have been in memory at once."""
    return _refusal(work, "bytes", needed_by, budget_bytes)


def refusal_of(error: BaseException | None) -> dict[str, Any] | None:
    if isinstance(error, BudgetError):
        return error.refusal
    if isinstance(error, ContextError):
        return _refusal("The prompt", "tokens", {"prompt": error.tokens, "reply": 1}, error.context)
    return None


def _refusal(work: str, unit: str, needed_by: dict[str, int], limit: int | None) -> dict[str, Any]:
    return {"work": work, "unit": unit, "needed": sum(needed_by.values()), "limit": limit, "needed_by": needed_by}
