"""`glimmer plan`: where every byte will go."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import RenderableType
from rich.text import Text

import glimmer_local
from cli import flags
from cli.render.report import LOOKS, bar, show, table
from cli.render.terminal import command, printable
from glimmer_local.units import MIB, as_budget, format_bytes

if TYPE_CHECKING:
    from glimmer_local import MemoryPlan

PART_NAMES = {"kv_cache": "KV cache"}
HOST_TIERS = {"pinned": "pinned", "pageable": "pageable", "disk": "read from disk"}


def _bandwidth(help: str) -> Any:
    return typer.Option(metavar="GB/S", help=help, rich_help_panel="For the estimate of speed", show_default=False)


@flags.with_loading_flags
def plan(
    device_bandwidth: Annotated[float | None, _bandwidth("Of the device's memory. Default: measured.")] = None,
    link_bandwidth: Annotated[float | None, _bandwidth("Of PCIe, or on a CPU, of the disk.")] = None,
    as_json: flags.Json = False,
    debug: flags.Debug = False,
    **loading: Any,
) -> None:
    """Show where every byte will go, from headers alone. With --device cuda and a budget it needs no GPU."""
    with command(debug):
        memory_plan = glimmer_local.plan(device_bandwidth=device_bandwidth, link_bandwidth=link_bandwidth, **loading)
        if as_json:
            print(json.dumps(memory_plan.to_json()))
        else:
            show(_sections(memory_plan))


def _sections(plan: "MemoryPlan") -> Iterator[RenderableType]:
    peak = format_bytes(plan.peak_bytes)
    budget = format_bytes(plan.budget_bytes)
    yield Text(f"Peak {peak} of a budget of {budget} on {plan.settings['device']} (calculated)", "bold")
    parts = plan.resident_bytes | {"transient": max(plan.transient_bytes.values())}
    yield bar(parts, plan.budget_bytes)
    yield _parts_table(plan, parts)
    yield _facts_table(plan)
    advice = [("Note", note) for note in plan.notes] + [("Hint", hint) for hint in plan.hints]
    if advice:
        yield table(None, [[Text(kind, "yellow"), printable(text)] for kind, text in advice])


def _parts_table(plan: "MemoryPlan", parts: dict[str, int]) -> RenderableType:
    remarks = _remarks(plan)
    rows: list[list[RenderableType]] = []
    for part, nbytes in parts.items():
        if nbytes or remarks[part]:
            look = LOOKS[part]
            rows.append([Text(look.mark, look.colour), PART_NAMES.get(part, part), format_bytes(nbytes), remarks[part]])
    rows.append([".", "free", format_bytes(plan.budget_bytes - plan.peak_bytes), ""])
    return table(["", "Part", ">Size", ""], rows)


def _remarks(plan: "MemoryPlan") -> dict[str, str]:
    """What the table says beside each part."""
    decoder = plan.blocks["decoder"]
    vision = plan.blocks["vision"]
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


def _facts_table(plan: "MemoryPlan") -> RenderableType:
    settings = {name: f"{name.replace('_', ' ')} {value}" for name, value in plan.settings.items()}
    on_host = [f"{format_bytes(nbytes)} {HOST_TIERS[tier]}" for tier, nbytes in plan.host_bytes.items() if nbytes]
    facts = {
        "Auto chose": ", ".join(setting for name, setting in settings.items() if name in plan.automatic),
        "Set": ", ".join(setting for name, setting in settings.items() if name not in plan.automatic),
        "On the host": ", ".join(on_host),
        "Least budget": as_budget(plan.minimum_budget_bytes),
        "Decode speed": _describe_speed(plan),
    }
    return table(None, [[Text(name, "bold"), printable(fact)] for name, fact in facts.items() if fact])


def _describe_speed(plan: "MemoryPlan") -> str:
    speed = plan.speed
    if not speed:
        return ""
    estimate = f"{speed.without_drafter:,.1f} tok/s"
    if speed.with_drafter:
        estimate += f" without the drafter, {speed.with_drafter:,.1f} with it"
    bandwidths = ", ".join(
        f"{name} {bandwidth.bytes_a_second / 1e9:,.0f} GB/s {bandwidth.source}"
        for name, bandwidth in (("memory", speed.rates.device), ("link", speed.rates.link))
    )
    return f"{estimate} (calculated: {bandwidths})"
