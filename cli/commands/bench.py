"""`glimmer bench`: prefill and decode speed, beside what this machine could do at best."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

import glimmer_local
from cli import flags
from cli.render.report import show, table
from cli.render.terminal import command
from glimmer_local.units import format_bytes, parse_tokens

if TYPE_CHECKING:
    from glimmer_local.engine.timing.throughput import Benchmark


@flags.with_loading_flags
def bench(
    prompt_tokens: Annotated[str, typer.Option(metavar="TOKENS", help="Read in each round.")] = "256",
    new_tokens: Annotated[str, typer.Option(metavar="TOKENS", help="Then generated, with no drafts.")] = "32",
    rounds: Annotated[int, typer.Option(min=1, help="The median is reported.")] = 3,
    latencies: Annotated[bool, typer.Option(help="Also time passes, drafts, a short prompt and an image.")] = True,
    as_json: flags.Json = False,
    debug: flags.Debug = False,
    **loading: Any,
) -> None:
    """Measure speed and latencies on random tokens."""
    with command(debug) as terminal:
        found = glimmer_local.bench(
            prompt_tokens=parse_tokens(prompt_tokens, "--prompt-tokens"),
            new_tokens=parse_tokens(new_tokens, "--new-tokens"),
            rounds=rounds,
            latencies=latencies,
            on_progress=terminal.show_progress,
            confirm_download=terminal.confirm_download,
            **loading,
        )
        terminal.end_progress()
        if as_json:
            print(json.dumps(found.to_json()))
            return
        peak = f"Peak {format_bytes(found.peak_bytes)} of {format_bytes(found.budget_bytes)} on {found.device}"
        show([table(None, _rates(found) + _latencies(found)), peak])


def _rates(found: "Benchmark") -> list[list[str]]:
    def against(name: str, unit: str, limit: str) -> str:
        share = found.shares.get(name)
        return f"{found.rates[name] / 1e9:,.1f} {unit}" + (f", {share:.0%} of {limit}" if share else "")

    rows = [
        [
            f"Prefill, {found.prompt_tokens:,} tokens",
            f"{found.prefill_tokens_s:,.1f} tok/s",
            against("matmul", "GFLOP/s", "a plain product's"),
        ],
        [
            f"Decode, {found.new_tokens:,} tokens",
            f"{found.decode_tokens_s:,.1f} tok/s",
            against("memory", "GB/s", "memory bandwidth"),
        ],
    ]
    if found.streamed_bytes:
        rows.append(["Streamed for each", format_bytes(found.streamed_bytes), against("link", "GB/s", "the link")])
    return rows


def _latencies(found: "Benchmark") -> list[list[str]]:
    passes = (found.pass_ms or {}).items()
    in_passes = {f"A pass of {rows} {'row' if rows == '1' else 'rows'}": ms for rows, ms in passes}
    in_passes["The drafter's turn"] = found.draft_ms
    in_passes["The slowest of 256 tokens"] = found.worst_token_ms
    rows = [
        [name, f"{ms:,.1f} ms", f"{ms / 1000 * found.decode_tokens_s:,.2f} of a token's time"]
        for name, ms in in_passes.items()
        if ms is not None
    ]
    if found.short_prompt_ms is not None:
        rows.append(["A prompt of 100 tokens", f"{found.short_prompt_ms:,.1f} ms", ""])
    if found.vision_s is not None:
        rows.append(["The largest image", f"{found.vision_s:,.2f} s", ""])
    return rows
