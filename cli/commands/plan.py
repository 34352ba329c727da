"""`glimmer plan`: where every byte will go."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import RenderableType
from rich.text import Text

import glimmer_local
from cli import flags
from cli.render.report import COLOURS, bar, show, table
from cli.render.terminal import command, printable
from glimmer_local.units import MIB, as_budget, format_bytes

if TYPE_CHECKING:
    from glimmer_local.planning.planner import MemoryPlan, Speed

NAMES = {"kv_cache": "KV cache"}
# Each part has a character of its own as well as a colour, so that the bar can be read without colours.
MARKS = dict(
    runtime="r",
    decoder="#",
    head="h",
    vision="v",
    drafter="d",
    kv_cache="k",
    checkpoints="c",
    staging="s",
    transient="t",
)


def _rate(help: str) -> Any:
    return typer.Option(metavar="GB/S", help=help, rich_help_panel="For the estimate of speed", show_default=False)


@flags.with_loading_flags
def plan(
    device_bandwidth: Annotated[float | None, _rate("Of the device's memory. Default: measured.")] = None,
    link_bandwidth: Annotated[float | None, _rate("Of PCIe, or on a CPU, of the disk.")] = None,
    as_json: flags.Json = False,
    debug: flags.Debug = False,
    **loading: Any,
) -> None:
    """Show where every byte will go, from headers alone. With --device cuda and a budget it needs no GPU."""
    with command(debug):
        found = glimmer_local.plan(device_bandwidth=device_bandwidth, link_bandwidth=link_bandwidth, **loading)
        if as_json:
            print(json.dumps(found.to_json()))
        else:
            show(_sections(found))


def _sections(plan: "MemoryPlan") -> Iterator[RenderableType]:
    peak, budget = format_bytes(plan.peak_bytes), format_bytes(plan.budget_bytes)
    yield Text(f"Peak {peak} of a budget of {budget} on {plan.settings['device']} (calculated)", "bold")
    parts = plan.resident_bytes | {"transient": max(plan.transient_bytes.values())}
    yield bar([(nbytes, MARKS[part], COLOURS[part]) for part, nbytes in parts.items()], plan.budget_bytes)

    notes = _notes(plan)
    rows: list[list[RenderableType]] = [
        [Text(MARKS[part], COLOURS[part]), NAMES.get(part, part), format_bytes(nbytes), notes[part]]
        for part, nbytes in parts.items()
        if nbytes or notes[part]
    ]
    rows.append([".", "free", format_bytes(plan.budget_bytes - plan.peak_bytes), ""])
    yield table(["", "Part", ">Size", ""], rows)

    def listed(automatic: bool) -> str:
        chosen = ((name, value) for name, value in plan.settings.items() if (name in plan.automatic) == automatic)
        return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in chosen)

    places = {"pinned": "pinned", "pageable": "pageable", "disk": "read from disk"}
    host = ", ".join(f"{format_bytes(nbytes)} {places[tier]}" for tier, nbytes in plan.host_bytes.items() if nbytes)
    facts = {"Auto chose": listed(True), "Set": listed(False), "On the host": host}
    facts["Least budget"] = as_budget(plan.minimum_budget_bytes)
    facts["Decode speed"] = _speed(plan.speed) if plan.speed else ""
    yield table(None, [[Text(name, "bold"), printable(value)] for name, value in facts.items() if value])
    if advice := [*(("Note", note) for note in plan.notes), *(("Hint", hint) for hint in plan.hints)]:
        yield table(None, [[Text(kind, "yellow"), printable(text)] for kind, text in advice])


def _speed(speed: "Speed") -> str:
    rates = ", ".join(
        f"{name} {rate.bytes_a_second / 1e9:,.0f} GB/s {rate.source}"
        for name, rate in (("memory", speed.rates.device), ("link", speed.rates.link))
    )
    drafted = f" without the drafter, {speed.with_drafter:,.1f} with it" if speed.with_drafter else ""
    return f"{speed.without_drafter:,.1f} tok/s{drafted} (calculated: {rates})"


def _notes(plan: "MemoryPlan") -> dict[str, str]:
    decoder, vision = plan.blocks["decoder"], plan.blocks["vision"]
    phases = ", ".join(f"{phase} {nbytes / MIB:.0f}" for phase, nbytes in plan.transient_bytes.items() if nbytes)
    return {
        "runtime": f"an allowance for {'CUDA' if plan.device == 'cuda' else 'Python and its libraries'}",
        "decoder": f"{decoder['resident']} blocks resident, {decoder['streamed']} streamed",
        "head": str(plan.settings["head"]),
        "vision": f"{vision['streamed']} blocks streamed" if vision["streamed"] else "",
        "drafter": "its weights and its context" if plan.resident_bytes["drafter"] else "",
        "kv_cache": f"{plan.context:,} tokens, {plan.settings['kv_cache']}",
        "checkpoints": "to resume from an earlier message" if plan.resident_bytes["checkpoints"] else "",
        "staging": "the slots that streamed blocks pass through" if plan.resident_bytes["staging"] else "",
        "transient": f"{phases} MiB",
    }
