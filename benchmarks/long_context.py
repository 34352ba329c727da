"""Fills a context through the command, on a small random checkpoint with the real head size, at its least budget.

python -m benchmarks.long_context
"""

import json
import tempfile
from pathlib import Path

from benchmarks import synthetic
from benchmarks.budget import MIB, minimum_budget
from benchmarks.process import GLIMMER, measured

TEMPLATE_TOKENS, REPLY_TOKENS = 18, 24


def write_model(folder):
    text = dict(num_attention_heads=4, head_dim=128, sliding_window=2048, max_position_embeddings=131_072)
    return synthetic.write_checkpoint(folder, synthetic.small_config(4, **text))


def fill(model, context):
    """The reply, which ends where the context does, the plan, and the kernel's peak."""
    options = ["--device", "cpu", "--text-only", "--context", context, "--prefill-chunk", 256]
    command = [*GLIMMER, "chat", "--json", "-m", model, *options, "--memory-profile", model / "profile.json"]
    text = ("All work and no play. " * context)[: context - TEMPLATE_TOKENS - REPLY_TOKENS - 1] + "!"
    finished, peak = measured([*command, "--vram-budget", f"{minimum_budget(model, options)}B"], text)
    assert "the end of the context" in finished.stderr, finished.stderr
    return json.loads(finished.stdout), json.loads((model / "profile.json").read_text())["plan"], peak


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder))
        fill(model, 2048)  # compiles the kernels, which would blur the comparison
        print(
            "| Positions filled | Cache, MiB | Planned peak | Kernel's peak | Prefill, s |\n|---:|---:|---:|---:|---:|"
        )
        for context in (13_107, 131_072):
            reply, plan, peak = fill(model, context)
            filled = reply["usage"]["prompt_tokens"] + reply["usage"]["completion_tokens"]
            sizes = (f"{size / MIB:.0f}" for size in (plan["resident_bytes"]["kv_cache"], plan["peak_bytes"], peak))
            print(f"| {filled:,} | {' | '.join(sizes)} | {reply['timings']['prefill_s']:.0f} |", flush=True)
