"""Times the choice of a token at the 30B's vocabulary, alone and as part of a whole token of a model of one block.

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
from benchmarks.report import print_header, print_row
from glimmer_local import load
from glimmer_local.sampling.sample import Sampler

VOCABULARY = synthetic.FULL_SIZE_VOCABULARY
TOKENS = 24
ROUNDS = 7
SAMPLINGS = {
    "greedy": dict(temperature=0, top_k=0, top_p=1),
    "top_k=64, top_p=0.95": dict(temperature=1, top_k=64, top_p=0.95),
    "top_k=0, top_p=0.95": dict(temperature=1, top_k=0, top_p=0.95),
}
# These are standard deviations of random logits. Nearly flat logits are the worst case for top_p.
FLAT_DEVIATION = 1
PEAKED_DEVIATION = 4


def ms_per_choice(sampling, deviation):
    logits = deviation * torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(0))
    sampler = Sampler(**sampling, min_p=0, seed=0)
    started = time.perf_counter()
    for position in range(TOKENS):
        sampler.choose(logits, position)
    return 1000 * (time.perf_counter() - started) / TOKENS


def ms_per_token(model, sampling):
    reply = model.chat([{"role": "user", "content": "Hello"}], max_tokens=TOKENS + 1, seed=0, **sampling)
    decoded = len(reply.token_ids) - 1  # The first token comes from the prefill.
    return 1000 * reply.timings.decode_s / decoded


def main(folder):
    if not (folder / "model.safetensors").exists():
        text = {"vocab_size": VOCABULARY}
        settings = synthetic.config(blocks=1, vision_blocks=1, text=text, vision=synthetic.SMALL_VISION)
        synthetic.write_checkpoint(folder, settings)
    with load(folder, device="cpu", text_only=True, context=512) as model:
        rounds = [{name: ms_per_token(model, sampling) for name, sampling in SAMPLINGS.items()} for _ in range(ROUNDS)]

    print_header("Sampling", "Choosing, flat logits, ms", "Peaked, ms", "A whole token, ms", "x greedy")
    for name, sampling in SAMPLINGS.items():
        flat_ms = median(ms_per_choice(sampling, FLAT_DEVIATION) for _ in range(ROUNDS))
        peaked_ms = median(ms_per_choice(sampling, PEAKED_DEVIATION) for _ in range(ROUNDS))
        token_ms = median(times[name] for times in rounds)
        ratio = median(times[name] / times["greedy"] for times in rounds)
        print_row(name, f"{flat_ms:.2f}", f"{peaked_ms:.2f}", f"{token_ms:.1f}", f"{ratio:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
