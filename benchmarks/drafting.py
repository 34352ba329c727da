"""What drafts save when blocks stream, and what a useless drafter costs: real block shapes, half of them from disk.

python -m benchmarks.drafting [FOLDER]    # writes 3.1 GiB there

Random weights have no good drafter. So the real one and the model both run, for their cost, and their tokens are then
replaced by a fixed text, which makes every draft right. Left to itself the drafter is always wrong.
"""

import sys
import tempfile
from pathlib import Path
from statistics import median
from unittest import mock

from benchmarks import synthetic
from glimmer_local import load, plan
from glimmer_local.engine.runner import Runner
from glimmer_local.sampling.sample import Sampler

BLOCKS, TOKENS, PARKED_TOKENS, ROUNDS = 8, 49, 96, 3
MIB = 2**20
OPTIONS = dict(device="cpu", text_only=True, context=512)
REQUEST = dict(messages=[{"role": "user", "content": "Hello"}], temperature=1, seed=0)


def half_streamed(model, **options):
    budget = plan(model, **OPTIONS, **options).peak_bytes - (BLOCKS // 2 - 2) * 259 * MIB + 32 * MIB
    loaded = load(model, vram_budget=budget, **OPTIONS, **options)
    assert loaded.plan.blocks["decoder"]["streamed"] == BLOCKS // 2, loaded.plan.blocks
    return loaded


def decode(loaded, tokens):
    def streamed():
        return sum(p["streamed_bytes"] for p in loaded.memory_profile()["measured"]["phases"] if p["name"] == "decode")

    before, reply = streamed(), loaded.chat(max_tokens=tokens, **REQUEST)
    count = len(reply.token_ids) - 1
    return reply, count / reply.draft.passes, (streamed() - before) / count / MIB, count / reply.timings.decode_s


def main(folder):
    settings, model, drafter = (
        synthetic.config(BLOCKS, 1, vision=synthetic.SMALL_VISION),
        folder / "model",
        folder / "drafter",
    )
    if not drafter.exists():
        synthetic.write_checkpoint(model, settings)
        synthetic.write_drafter(drafter, settings, layers=1, taps=[3])
    print("| Drafts right | Tokens a pass | MiB streamed a token | Their product | Tokens a second |")
    print("|---|---:|---:|---:|---:|")
    with half_streamed(model) as loaded:
        draft, rows = Runner.draft, {"No drafter": decode(loaded, TOKENS)[1:]}
    for right in (1, 3, 7, 15):
        with (
            mock.patch.object(Runner, "draft", lambda runner, tokens: [1] * len(draft(runner, tokens))),
            mock.patch.object(Sampler, "choose_each", lambda sampler, rows, position: iter([1] * len(rows))),
            half_streamed(model, draft=drafter, draft_depth=right) as loaded,
        ):
            rows[str(right)] = decode(loaded, TOKENS)[1:]
    for name, (a_pass, mib, rate) in rows.items():
        print(f"| {name} | {a_pass:.1f} | {mib:,.0f} | {a_pass * mib:,.0f} | {rate:.1f} |", flush=True)
    ratios = []
    for _ in range(ROUNDS):
        with half_streamed(model) as loaded:
            undrafted = decode(loaded, PARKED_TOKENS)[-1]
        with half_streamed(model, draft=drafter) as loaded:
            decode(loaded, 24)
            assert loaded.drafter_is_parked
            ratios.append(undrafted / decode(loaded, PARKED_TOKENS)[-1])
    print(
        f"\nAlways wrong and parked, a token takes {median(ratios):.2f} times as long:", *map("{:.2f}".format, ratios)
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
