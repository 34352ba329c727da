"""What choosing a token costs at the 30B's vocabulary, and what that adds to a whole token of a model of one block.

python -m benchmarks.sampling [FOLDER]    # writes 5.3 GiB there

With 52 blocks, the same milliseconds are a far smaller share.
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

from benchmarks import synthetic
from glimmer_local import load
from glimmer_local.sampling.sample import Sampler

VOCABULARY, TOKENS, ROUNDS = 202_048, 24, 7
SETTINGS = {
    "greedy": dict(temperature=0, top_k=0, top_p=1),
    "top_k=64, top_p=0.95": dict(temperature=1, top_k=64, top_p=0.95),
    "top_k=0, top_p=0.95": dict(temperature=1, top_k=0, top_p=0.95),
}
SPREADS = (1, 4)  # the deviation of random logits: nearly flat, which is the worst case, and peaked


def choosing_ms(settings, spread):
    logits = spread * torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(0))
    sampler = Sampler(**settings, min_p=0, seed=0)
    started = time.perf_counter()
    for position in range(TOKENS):
        sampler.choose(logits, position)
    return 1000 * (time.perf_counter() - started) / TOKENS


def token_ms(model, settings):
    reply = model.chat([{"role": "user", "content": "Hello"}], max_tokens=TOKENS + 1, seed=0, **settings)
    return 1000 * reply.timings.decode_s / (len(reply.token_ids) - 1)


def main(folder):
    if not (folder / "model.safetensors").exists():
        settings = synthetic.config(1, 1, {"vocab_size": VOCABULARY}, synthetic.SMALL_VISION)
        synthetic.write_checkpoint(folder, settings)
    with load(folder, device="cpu", text_only=True, context=512) as model:
        rounds = [{name: token_ms(model, settings) for name, settings in SETTINGS.items()} for _ in range(ROUNDS)]
    print("| Sampling | Choosing, flat logits, ms | Peaked, ms | A whole token, ms | x greedy |")
    print("|---|---:|---:|---:|---:|")
    for name, settings in SETTINGS.items():
        flat, peaked = (median(choosing_ms(settings, spread) for _ in range(ROUNDS)) for spread in SPREADS)
        whole = median(one[name] for one in rounds)
        ratio = median(one[name] / one["greedy"] for one in rounds)
        print(f"| {name} | {flat:.2f} | {peaked:.2f} | {whole:.1f} | {ratio:.2f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
