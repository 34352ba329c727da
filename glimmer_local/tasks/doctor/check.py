"""The result of one check. `import glimmer_local` imports this module, so it must import nothing heavy."""

from dataclasses import dataclass
from typing import Literal, Self

PLEASE_REPORT = "Please report it, with this output."


@dataclass(frozen=True)
class Check:
    """A warning means that glimmer will be slower than it could be. A failure means that it cannot be trusted."""

    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    remedy: str | None = None

    @classmethod
    def of(
        cls, name: str, passed: bool, detail: str, remedy: str, otherwise: Literal["warning", "failed"] = "failed"
    ) -> Self:
        """A check that is ok if it passed. If not, it has the status `otherwise`, and the remedy."""
        if passed:
            return cls(name, "ok", detail)
        return cls(name, otherwise, detail, remedy)
