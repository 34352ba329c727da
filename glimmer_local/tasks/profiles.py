"""Reads a saved memory profile, with what was planned beside what was measured."""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from glimmer_local.errors import InputError
from glimmer_local.profile_file import VERSION

MAX_FILE_MB = 16
MAX_NUMBER = 2**63
QUOTED_CHARACTERS = 20  # of a bad value, in an error
PHASES = ("load", "vision", "prefill", "decode")
OUTCOMES = ("running", "ok", "failed", "interrupted")
SOURCES = {
    "rss": "the resident set, from the operating system",
    "nvml": "the process's GPU memory, from the driver",
    "allocator": "torch's allocator, plus an estimate for the CUDA context",
}


class Sizes(NamedTuple):
    """Bytes as planned and as measured. Either is None if the profile does not have it."""

    planned: float | None
    measured: float | None


@dataclass(frozen=True)
class Phase:
    name: str
    seconds: float
    resident: Sizes
    transient: Sizes
    streamed_bytes: float


@dataclass(frozen=True)
class Profile:
    outcome: str  # one of OUTCOMES
    source: str  # a key of SOURCES
    budget_bytes: float | None  # None if the run ended before it had a plan
    peak: Sizes
    peak_before_load_bytes: float | None  # Older profiles lack it.
    parts: dict[str, Sizes]  # of what is resident
    phases: list[Phase]
    timeline: list[tuple[float, float]]  # seconds since the start, and the bytes in use then
    spans: list[tuple[str, float, float]]  # a phase, and the seconds at which it started and ended

    @property
    def source_description(self) -> str:
        return SOURCES[self.source]


def read_profile(path: str | PathLike[str]) -> Profile:
    """Reads what `--memory-profile` wrote. Each string in the result is a known word, and safe to show anywhere."""
    remedy = "Write one with `glimmer chat --memory-profile FILE`."
    max_bytes = MAX_FILE_MB * 10**6
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    try:
        if len(data) > max_bytes:
            raise ValueError(f"it is over {MAX_FILE_MB} MB")
        return _parse_profile(json.loads(data))
    except KeyError as error:
        raise InputError(f"{path} is not a memory profile: it has no {error}. {remedy}") from error
    except (ValueError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise InputError(f"{path} is not a memory profile that this glimmer can read: {error}. {remedy}") from error


def _parse_profile(saved: dict[str, Any]) -> Profile:
    if saved["version"] != VERSION:
        raise ValueError(f"its version is {_shorten(saved['version'])}, not {VERSION}")
    measured = saved["measured"]
    plan = saved["plan"]  # which is empty if the run ended before it had one

    resident = {part: _number(nbytes) for part, nbytes in plan.get("resident_bytes", {}).items()}
    planned_resident = sum(resident.values()) if resident else None
    planned_allocated = sum(nbytes for part, nbytes in resident.items() if part != "runtime") if resident else None
    parts = {
        "runtime": Sizes(resident.get("runtime"), _optional_number(measured, "runtime_bytes")),
        "weights, cache and slots": Sizes(planned_allocated, _optional_number(measured, "allocated_bytes")),
        "unaccounted": Sizes(None, _number(measured["unaccounted_bytes"], least=-math.inf)),
    }
    phases = [_parse_phase(phase, planned_resident, plan.get("transient_bytes", {})) for phase in measured["phases"]]
    return Profile(
        outcome=_word(saved.get("outcome", "ok"), OUTCOMES),
        source=_word(measured["source"], tuple(SOURCES)),
        budget_bytes=_optional_number(plan, "budget_bytes"),
        peak=Sizes(_optional_number(plan, "peak_bytes"), _number(measured["peak_bytes"])),
        peak_before_load_bytes=_optional_number(measured, "peak_before_load_bytes"),
        parts=parts,
        phases=sorted(phases, key=lambda phase: PHASES.index(phase.name)),
        timeline=sorted((_number(seconds), _number(nbytes)) for seconds, nbytes in saved["timeline"]),
        spans=[(_word(name, PHASES), _number(start), _number(end)) for name, start, end in saved.get("spans", ())],
    )


def _parse_phase(phase: dict[str, Any], planned_resident: float | None, planned_transients: dict[str, Any]) -> Phase:
    name = _word(phase["name"], PHASES)
    return Phase(
        name=name,
        seconds=_number(phase["seconds"]),
        resident=Sizes(planned_resident, _number(phase["resident_bytes"])),
        transient=Sizes(_optional_number(planned_transients, name), _number(phase["transient_bytes"])),
        streamed_bytes=_number(phase["streamed_bytes"]),
    )


def _number(value: Any, least: float = 0) -> float:
    if type(value) not in (int, float) or not least <= value < MAX_NUMBER:
        raise ValueError(f"{_shorten(value)!r} is not a size or a time")
    return float(value)


def _optional_number(values: dict[str, Any], key: str) -> float | None:
    return None if values.get(key) is None else _number(values[key])


def _word(value: Any, known: Collection[str]) -> str:
    if value not in known:
        raise ValueError(f"{_shorten(value)!r} is not one of {', '.join(known)}")
    return str(value)


def _shorten(value: object) -> str:
    return str(value)[:QUOTED_CHARACTERS]
