"""The whole 30B in NVFP4 with random weights (23 GB), asked about a photograph with 128K of context.

python -m benchmarks.full_size FOLDER                                     # in 6GB
python -m benchmarks.full_size FOLDER 22GB 15GiB 7GiB --bench --drafter    # on a GPU
"""

import argparse
import json
import lzma
import shutil
import tempfile
import time
from pathlib import Path

from benchmarks import synthetic
from benchmarks.process import GLIMMER, measured

PHOTO = Path(__file__).parent.parent / "examples" / "cat.jpg"
SETTINGS = synthetic.config(52, 50, {"vocab_size": 202_048})
DRAFTER = dict(layers=5, taps=[1, 13, 25, 37, 49])  # as the published one


def write(folder, release):
    """`release` is a folder of the real one's small files. Without it, the tokenizer is far smaller."""
    synthetic.write_checkpoint(folder, SETTINGS)
    for path in release.iterdir() if release else ():
        if path.suffix == ".xz":
            (folder / path.stem).write_bytes(lzma.decompress(path.read_bytes()))
        elif "safetensors" not in path.name:
            shutil.copyfile(path, folder / path.name)
    (folder / "complete").touch()


def run(*arguments):
    finished, peak = measured([*GLIMMER, *arguments, "--json"])
    if finished.returncode:
        raise SystemExit(finished.stderr)
    return json.loads(finished.stdout), peak


def chat(flags):
    with tempfile.TemporaryDirectory() as scratch:
        started, path = time.perf_counter(), Path(scratch) / "profile.json"
        question = "What is in this photo?", "--image", PHOTO, "--max-tokens", 16, "--memory-profile", path
        reply, kernels_peak = run("chat", *question, *flags)
        seconds, profile = time.perf_counter() - started, json.loads(path.read_text())
    plan, usage, timings = profile["plan"], reply["usage"], reply["timings"]
    peak = kernels_peak if plan["device"] == "cpu" else profile["measured"]["peak_bytes"]
    print(f"  peak {peak / 1e9:.2f} GB by {profile['measured']['source']}, planned {plan['peak_bytes'] / 1e9:.2f}")
    print(
        f"  {plan['blocks']['decoder']['streamed']} of 52 blocks streamed, {seconds:.0f} s in all: {timings}\n  {usage}"
    )
    if peak > plan["budget_bytes"]:
        raise SystemExit("The budget did not hold.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("budgets", nargs="*", default=["6GB"])
    parser.add_argument("--release", type=Path, help="the real config, tokenizer and template, to use in place of ours")
    parser.add_argument("--bench", action="store_true", help="also run `glimmer bench` at each budget")
    parser.add_argument("--drafter", action="store_true", help="with a random drafter of the real size (5 GB)")
    arguments = parser.parse_args()
    if not (arguments.folder / "complete").exists():
        write(arguments.folder, arguments.release)
    drafter = arguments.folder / "drafter"
    if arguments.drafter and not drafter.exists():
        synthetic.write_drafter(drafter, SETTINGS, **DRAFTER)
    draft = drafter if arguments.drafter else "none"
    for budget in arguments.budgets:
        print(budget, flush=True)
        chat(flags := ["-m", arguments.folder, "--context", "128K", "--vram-budget", budget, "--draft", draft])
        if arguments.bench:
            print(" ", run("bench", *flags, "--prompt-tokens", 4096)[0])
