"""A profile's words and figures, which the terminal and the page share."""

from glimmer_local.tasks.profiles import Pair, Profile
from glimmer_local.units import format_bytes

Table = tuple[list[str], list[list[str]]]


def headline(profile: Profile) -> str:
    peak, budget = profile.peak.measured or 0, profile.budget_bytes
    ending = {"ok": "", "failed": " The run failed.", "interrupted": " The run was interrupted."}[profile.outcome]
    if budget is None:
        return f"Peak {format_bytes(peak)}, before there was a plan.{ending}"
    verdict = "within" if peak <= budget else f"{format_bytes(peak - budget)} OVER"
    return f"Peak {format_bytes(peak)}, {verdict} the budget of {format_bytes(budget)}.{ending}"


def tables(profile: Profile) -> list[Table]:
    phases = [
        [
            row.name,
            f"{row.seconds:.1f}",
            *_cells(row.resident),
            *_cells(row.transient),
            format_bytes(row.streamed_bytes),
        ]
        for row in profile.phases
    ]
    pairs = [f"{kind}\n{side}" for kind in ("Resident", "Transient") for side in ("planned", "measured")]
    totals = [[name, *_cells(pair)] for name, pair in (profile.parts | {"peak": profile.peak}).items()]
    return [(["Phase", "Seconds", *pairs, "Streamed"], phases), (["", "Planned", "Measured"], totals)]


def _cells(pair: Pair) -> list[str]:
    return ["-" if nbytes is None else format_bytes(nbytes) for nbytes in (pair.planned, pair.measured)]
