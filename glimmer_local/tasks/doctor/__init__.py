"""Checks of this machine, for a user to run and paste. Import nothing heavy here: `--help` passes through."""

from dataclasses import dataclass
from typing import Literal

REPORT = "Please report it, with this output."


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "failed", "skipped"]  # a warning costs speed, and a failure trust
    detail: str
    remedy: str | None = None

    @classmethod
    def of(
        cls, name: str, passed: bool, detail: str, remedy: str, otherwise: Literal["warning", "failed"] = "failed"
    ) -> "Check":
        return cls(name, "ok", detail) if passed else cls(name, otherwise, detail, remedy)
