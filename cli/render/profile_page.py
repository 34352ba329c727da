"""A profile as one HTML file: an SVG timeline against the budget, with no script and nothing fetched."""

from dataclasses import dataclass
from importlib.resources import files
from math import ceil, floor, log10

from cli.render.profile_tables import headline, tables
from glimmer_local import Profile
from glimmer_local.units import GIB, MIB, format_bytes

# The edges of the plot, within the template's drawing of 960 by 372.
LEFT = 72
RIGHT = 944
TOP = 16
BOTTOM = 340

HEADROOM = 1.08  # leaves space for the budget's label above its line
MIN_SECONDS = 0.001  # so that an empty timeline still has a scale
MAX_TICKS = 8


@dataclass(frozen=True)
class Axes:
    """The values at the plot's right and top edges. Both axes start from zero."""

    seconds: float
    nbytes: float

    def x(self, seconds: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * min(seconds / self.seconds, 1), 1)

    def y(self, nbytes: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * nbytes / self.nbytes, 1)


def render_page(profile: Profile) -> str:
    import jinja2

    times = [seconds for seconds, _ in profile.timeline]
    sizes = [nbytes for _, nbytes in profile.timeline]
    highest = max(*sizes, profile.budget_bytes or 0, profile.peak.planned or 0, MIB)
    axes = Axes(max([*times, MIN_SECONDS]), HEADROOM * highest)
    unit, unit_name = (GIB, "GiB") if highest >= 2 * GIB else (MIB, "MiB")
    template = files("cli.render").joinpath("profile_page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(
        profile=profile,
        headline=headline(profile),
        source=profile.source_description,
        tables=tables(profile),
        size=format_bytes,
        x=axes.x,
        y=axes.y,
        plot={"left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM},
        time_ticks=[(tick, f"{tick:g} s") for tick in _ticks(axes.seconds)],
        size_ticks=[(tick * unit, f"{tick:g} {unit_name}") for tick in _ticks(axes.nbytes / unit)],
    )


def _ticks(end: float) -> list[float]:
    """Round numbers from zero up to `end`, at the finest round step that gives no more than `MAX_TICKS`."""
    decade = 10.0 ** floor(log10(end / MAX_TICKS))
    round_steps = [decade * factor for factor in (1, 2, 5, 10, 20)]
    step = next(step for step in round_steps if end / step <= MAX_TICKS)
    return [number * step for number in range(ceil(end / step))]
