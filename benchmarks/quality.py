"""What the cache, the tuned path and packed weights cost a trained model, and whether it can still find a fact.

python -m benchmarks.quality [divergence] [retrieval]
"""

import random
import sys
from pydoc_data.topics import topics

from glimmer_local import evaluate, load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, TRIALS = 4096, 6
WIDTHS = ("k8v8", "k6v4", "k5v4", "k4v4", "k4v2")
SETTINGS = [
    *({"dtype": "float32", "kv_cache": width} for width in WIDTHS),
    {"kv_cache": "exact"},
    {"kv_cache": "k5v4"},
    {"dtype": "float32", "kv_cache": "exact", "head": "int8"},
    {"dtype": "float32", "kv_cache": "exact", "head": "nvfp4"},
    {"kv_cache": "exact", "quantize": "nvfp4", "head": "exact"},
]


def english():
    """From the Python reference, which comes with Python."""
    return "\n".join(topics[name] for name in ("execmodel", "objects", "types"))


def divergence():
    print("| Options | Mean KL | Same likeliest token | Perplexity |\n|---|---:|---:|---:|")
    for options in SETTINGS:
        found = evaluate(english(), MODEL, max_tokens=TOKENS, **options)
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())
        print(f"| `{flags}` | {found.kl_mean:.1e} | {found.top1_agreement:.1%} | {found.perplexity:.3f} |", flush=True)
    copied = evaluate(english()[:8000] * 2, MODEL, max_tokens=TOKENS, dtype="float32")
    print(f"\nk5v4 on a text that repeats itself from beyond the tail: {copied.kl_mean:.1e}.")
    print(f"The exact run's perplexity is {found.exact_perplexity:.3f}.\n")


def retrieval():
    """A number lies past the sink, and about 1,500 tokens before the exact tail begins. The control leaves it out."""
    print(f"| Cache | Found, of {TRIALS} |\n|---|---:|")
    for width, planted in [("exact", True), ("k5v4", True), ("k4v2", True), ("exact", False)]:
        chance, found = random.Random(0), 0
        with load(MODEL, kv_cache=width, context=4096) as model:
            for _ in range(TRIALS):
                number, start = str(chance.randrange(10_000, 100_000)), chance.randrange(20_000)
                filler = " ".join(english()[start : start + 20_000].split())
                fact = f"The secret code of the vault is {number}. Remember it." * planted
                text = f"{filler[:1500]}\n\n{fact}\n\n{filler[1500:13000]}\n\nWhat is the secret code of the vault?"
                reply = model.chat([{"role": "user", "content": text}], temperature=0, max_tokens=24)
                assert reply.usage.prompt_tokens > 2600
                found += number in reply.content
        print(f"| `{width}`{'' if planted else ', with no fact planted'} | {found} |", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["divergence", "retrieval"]:
        {"divergence": divergence, "retrieval": retrieval}[name]()
