"""A profile's words and figures, which the terminal and the page share."""

from typing import NamedTuple

from glimmer_local import Profile
from glimmer_local.units import format_bytes

ENDINGS = {
    "running": " The run is still going, or was killed.",
    "ok": "",
    "failed": " The run failed.",
    "interrupted": " The run was interrupted.",
}
PHASE_HEADINGS = [
    "Phase",
    "Seconds",
    "Resident\nplanned",
    "Resident\nmeasured",
    "Transient\nplanned",
    "Transient\nmeasured",
    "Streamed",
]


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]


def headline(profile: Profile) -> str:
    peak = profile.peak.measured or 0
    budget = profile.budget_bytes
    ending = ENDINGS[profile.outcome]
    if not peak:
        return f"Nothing was measured, since loading had not begun.{ending}"
    if peak == profile.peak_before_load_bytes:
        ending = f"{ending} The peak came before the load."
    if budget is None:
        return f"Peak {format_bytes(peak)}, before there was a plan.{ending}"
    verdict = "within" if peak <= budget else f"{format_bytes(peak - budget)} OVER"
    return f"Peak {format_bytes(peak)}, {verdict} the budget of {format_bytes(budget)}.{ending}"


def tables(profile: Profile) -> list[Table]:
    phase_rows = [
        [phase.name, f"{phase.seconds:.1f}", *_size_cells(*phase.resident, *phase.transient, phase.streamed_bytes)]
        for phase in profile.phases
    ]
    totals = profile.parts | {"peak": profile.peak}
    total_rows = [[name, *_size_cells(sizes.planned, sizes.measured)] for name, sizes in totals.items()]
    return [Table(PHASE_HEADINGS, phase_rows), Table(["", "Planned", "Measured"], total_rows)]


def _size_cells(*sizes: float | None) -> list[str]:
    return ["-" if nbytes is None else format_bytes(nbytes) for nbytes in sizes]
