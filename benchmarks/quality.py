"""Measures what the cache, the tuned path and packed weights cost a trained model, and whether it still finds a fact.

python -m benchmarks.quality [divergence] [retrieval]
"""

import random
import sys
from pydoc_data.topics import topics

from benchmarks.report import print_header, print_row
from glimmer_local import evaluate, load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 4096
CACHE_FORMATS = ("k8v8", "k6v4", "k5v4", "k4v4", "k4v2")
SETTINGS = [
    *({"dtype": "float32", "kv_cache": kv_cache} for kv_cache in CACHE_FORMATS),
    {"kv_cache": "exact"},
    {"kv_cache": "k5v4"},
    {"dtype": "float32", "kv_cache": "exact", "head": "int8"},
    {"dtype": "float32", "kv_cache": "exact", "head": "nvfp4"},
    {"kv_cache": "exact", "quantize": "nvfp4", "head": "exact"},
]
REPEATED_CHARACTERS = 8000  # The copy starts so far back that the original has left the cache's exact tail.

# These put the fact past the cache's sink, and about 1,500 tokens before its exact tail begins.
EXCERPT_CHARACTERS = 20_000
FACT_OFFSET = 1500
FILLER_CHARACTERS = 13_000
MIN_PROMPT_TOKENS = 2600
TRIALS = 6


def english():
    """Prose from the language reference that comes with Python."""
    return "\n".join(topics[name] for name in ("execmodel", "objects", "types"))


def measure_divergence():
    print_header("Options", "Mean KL", "Same likeliest token", "Perplexity")
    for options in SETTINGS:
        result = evaluate(english(), MODEL, max_tokens=TOKENS, **options)
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())
        print_row(f"`{flags}`", f"{result.kl_mean:.1e}", f"{result.top1_agreement:.1%}", f"{result.perplexity:.3f}")
    repeated = evaluate(english()[:REPEATED_CHARACTERS] * 2, MODEL, max_tokens=TOKENS, dtype="float32")
    print(f"\nk5v4 on a text that repeats itself from beyond the tail: {repeated.kl_mean:.1e}.")
    print(f"The exact run's perplexity is {result.exact_perplexity:.3f}.\n")


def finds_code(model, generator, planted):
    """Whether the model repeats a number from within a long text. The control, not `planted`, leaves the number out."""
    code = str(generator.randrange(10_000, 100_000))
    start = generator.randrange(EXCERPT_CHARACTERS)
    filler = " ".join(english()[start : start + EXCERPT_CHARACTERS].split())
    fact = f"The secret code of the vault is {code}. Remember it." if planted else ""
    question = "What is the secret code of the vault?"
    text = "\n\n".join([filler[:FACT_OFFSET], fact, filler[FACT_OFFSET:FILLER_CHARACTERS], question])
    reply = model.chat([{"role": "user", "content": text}], temperature=0, max_tokens=24)
    assert reply.usage.prompt_tokens > MIN_PROMPT_TOKENS
    return code in reply.content


def measure_retrieval():
    print_header("Cache", f"Found, of {TRIALS}")
    for kv_cache, planted in [("exact", True), ("k5v4", True), ("k4v2", True), ("exact", False)]:
        generator = random.Random(0)
        with load(MODEL, kv_cache=kv_cache, context=TOKENS) as model:
            successes = sum(finds_code(model, generator, planted) for _ in range(TRIALS))
        print_row(f"`{kv_cache}`" if planted else f"`{kv_cache}`, with no fact planted", successes)


MEASUREMENTS = {"divergence": measure_divergence, "retrieval": measure_retrieval}

if __name__ == "__main__":
    for name in sys.argv[1:] or MEASUREMENTS:
        MEASUREMENTS[name]()
