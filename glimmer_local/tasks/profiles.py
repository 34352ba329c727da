"""Reads a saved memory profile, with what was planned beside what was measured."""

import json
import math
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from glimmer_local.errors import InputError

MAX_FILE_BYTES = 16 * 10**6
PHASES = ("load", "vision", "prefill", "decode")
SOURCES = {
    "rss": "the resident set, from the operating system",
    "nvml": "the process's GPU memory, from the driver",
    "allocator": "torch's allocator, plus an estimate for the CUDA context",
}


@dataclass(frozen=True)
class Pair:
    planned: float | None
    measured: float | None


@dataclass(frozen=True)
class PhaseRow:
    name: str
    seconds: float
    resident: Pair
    transient: Pair
    streamed_bytes: float


@dataclass(frozen=True)
class Profile:
    outcome: str  # ok, failed or interrupted
    source: str
    budget_bytes: float | None  # None if the run ended before it had a plan
    peak: Pair
    parts: dict[str, Pair]  # of what is resident
    phases: list[PhaseRow]
    timeline: list[tuple[float, float]]
    spans: list[tuple[str, float, float]]


def read_profile(path: str | PathLike[str]) -> Profile:
    """All of its text is one of a few known words, so it is safe to show anywhere."""
    remedy = "Write one with `glimmer chat --memory-profile FILE`."
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    try:
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is over {MAX_FILE_BYTES // 10**6} MB")
        return _profile(json.loads(data))
    except KeyError as error:
        raise InputError(f"{path} is not a memory profile: it has no {error}. {remedy}") from error
    except (ValueError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise InputError(f"{path} is not a memory profile that this glimmer can read: {error}. {remedy}") from error


def _profile(saved: dict[str, Any]) -> Profile:
    if saved["version"] != 1:
        raise ValueError(f"its version is {str(saved['version'])[:20]}, not 1")
    measured, plan = saved["measured"], saved["plan"]
    resident = {part: _number(nbytes) for part, nbytes in plan.get("resident_bytes", {}).items()}
    total, runtime = sum(resident.values()) if resident else None, resident.get("runtime")
    parts = {
        "runtime": Pair(runtime, _optional(measured, "runtime_bytes")),
        "weights, cache and slots": Pair(total and total - (runtime or 0), _optional(measured, "allocated_bytes")),
        "unaccounted": Pair(None, _number(measured["unaccounted_bytes"], least=-math.inf)),
    }
    phases = [
        PhaseRow(
            name=_word(phase["name"], PHASES),
            seconds=_number(phase["seconds"]),
            resident=Pair(total, _number(phase["resident_bytes"])),
            transient=Pair(
                _optional(plan.get("transient_bytes", {}), phase["name"]), _number(phase["transient_bytes"])
            ),
            streamed_bytes=_number(phase["streamed_bytes"]),
        )
        for phase in measured["phases"]
    ]
    return Profile(
        outcome=_word(saved.get("outcome", "ok"), ("ok", "failed", "interrupted")),
        source=_word(measured["source"], tuple(SOURCES)),
        budget_bytes=_optional(plan, "budget_bytes"),
        peak=Pair(_optional(plan, "peak_bytes"), _number(measured["peak_bytes"])),
        parts=parts,
        phases=sorted(phases, key=lambda phase: PHASES.index(phase.name)),
        timeline=sorted((_number(seconds), _number(nbytes)) for seconds, nbytes in saved["timeline"]),
        spans=[(_word(name, PHASES), _number(start), _number(end)) for name, start, end in saved.get("spans", ())],
    )


def _number(value: Any, least: float = 0) -> float:
    if type(value) not in (int, float) or not least <= value < 2**63:
        raise ValueError(f"{str(value)[:20]!r} is not a size or a time")
    return float(value)


def _optional(values: dict[str, Any], key: str) -> float | None:
    return None if values.get(key) is None else _number(values[key])


def _word(value: Any, known: tuple[str, ...]) -> str:
    if value not in known:
        raise ValueError(f"{str(value)[:20]!r} is not one of {', '.join(known)}")
    return str(value)
