"""Fills a context through the command, on a small random checkpoint with the real head size, at its least budget.

python -m benchmarks.long_context
"""

import json
import tempfile
from pathlib import Path

from benchmarks import synthetic
from benchmarks.budget import minimum_budget
from benchmarks.process import GLIMMER, measured
from benchmarks.report import MIB, print_header, print_row

TEMPLATE_TOKENS = 18  # The synthetic chat template puts these around one message.
REPLY_TOKENS = 24
FULL_CONTEXT = 131_072


def write_model(folder):
    text = dict(num_attention_heads=4, head_dim=128, sliding_window=2048, max_position_embeddings=FULL_CONTEXT)
    return synthetic.write_checkpoint(folder, synthetic.small_config(blocks=4, **text))


def fill(model, context):
    """Returns a reply that ends where the context does, its memory plan, and the kernel's peak in bytes."""
    options = ["--device", "cpu", "--text-only", "--context", context, "--prefill-chunk", 256]
    profile = model / "profile.json"
    command = [*GLIMMER, "chat", "--json", "-m", model, *options, "--memory-profile", profile]
    command += ["--vram-budget", f"{minimum_budget(model, options)}B"]
    characters = context - TEMPLATE_TOKENS - REPLY_TOKENS  # Each is a token.
    text = ("All work and no play. " * context)[: characters - 1] + "!"  # A space at the end would be stripped.
    finished, peak = measured(command, text)
    assert "the end of the context" in finished.stderr, finished.stderr
    return json.loads(finished.stdout), json.loads(profile.read_text())["plan"], peak


def main(folder):
    model = write_model(folder)
    fill(model, 2048)  # This run compiles the kernels, which would blur the comparison.
    print_header("Positions filled", "Cache, MiB", "Planned peak", "Kernel's peak", "Prefill, s", text_columns=())
    for context in (FULL_CONTEXT // 10, FULL_CONTEXT):
        reply, plan, kernel_peak = fill(model, context)
        positions = reply["usage"]["prompt_tokens"] + reply["usage"]["completion_tokens"]
        sizes = plan["resident_bytes"]["kv_cache"], plan["peak_bytes"], kernel_peak
        size_cells = [f"{size / MIB:.0f}" for size in sizes]
        print_row(f"{positions:,}", *size_cells, f"{reply['timings']['prefill_s']:.0f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
