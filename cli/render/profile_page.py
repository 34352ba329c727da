"""A profile as one HTML file: an SVG timeline against the budget, with no script and nothing fetched."""

from dataclasses import dataclass
from importlib.resources import files
from math import ceil, floor, log10

from cli.render.profile_tables import headline, tables
from glimmer_local.tasks.profiles import SOURCES, Profile
from glimmer_local.units import GIB, MIB, format_bytes

LEFT, RIGHT, TOP, BOTTOM = 72, 944, 16, 340  # of the plot, in a drawing of 960 by 372


@dataclass(frozen=True)
class Scales:
    seconds: float
    nbytes: float

    def x(self, seconds: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * min(seconds / self.seconds, 1), 1)

    def y(self, nbytes: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * nbytes / self.nbytes, 1)


def page(profile: Profile) -> str:
    import jinja2

    times, sizes = zip(*profile.timeline or [(0, 0)], strict=True)
    highest = max(*sizes, profile.budget_bytes or 0, profile.peak.planned or 0, MIB)
    scales = Scales(max(*times, 0.001), 1.08 * highest)
    unit, unit_name = (GIB, "GiB") if highest >= 2 * GIB else (MIB, "MiB")
    source = files("cli").joinpath("profile_page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(source).render(
        profile=profile,
        headline=headline(profile),
        source=SOURCES[profile.source],
        tables=tables(profile),
        size=format_bytes,
        x=scales.x,
        y=scales.y,
        plot={"left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM},
        time_ticks=[(tick, f"{tick:g} s") for tick in _ticks(scales.seconds)],
        size_ticks=[(tick * unit, f"{tick:g} {unit_name}") for tick in _ticks(scales.nbytes / unit)],
    )


def _ticks(end: float) -> list[float]:
    """Up to eight round numbers from zero."""
    decade = 10.0 ** floor(log10(end / 8))
    step = next(decade * factor for factor in (1, 2, 5, 10, 20) if end / (decade * factor) <= 8)
    return [number * step for number in range(ceil(end / step))]
