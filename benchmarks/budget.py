"""Does a budget hold on a CPU? Real block shapes, and the peak resident set as the kernel reports it.

python -m benchmarks.budget [FOLDER]    # writes a 3 GiB checkpoint there if there is none
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks import synthetic
from benchmarks.process import GLIMMER, measured

PHOTO = Path(__file__).parent.parent / "examples" / "cat.jpg"
MIB = 2**20


def flags(context="2K", image_tokens=256):
    return ["--device", "cpu", "--context", context, "--image-max-tokens", image_tokens, "--prefill-chunk", 128]


def minimum_budget(model, options):
    return json.loads(measured([*GLIMMER, "plan", "--json", "-m", model, *options])[0].stdout)["minimum_budget_bytes"]


def run(model, options, budget, image, text="What is this?", cold=False):
    """The reply, the profile, and the kernel's peak. A cold run has to compile its kernels."""
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder) / "profile.json"
        command = [*GLIMMER, "chat", "--json", "-m", model, *options, "--image", image, "--max-tokens", 4]
        command += ["--memory-profile", profile, *(["--vram-budget", f"{budget}B"] if budget else [])]
        finished, peak = measured(command, text, os.environ | ({"NUMBA_CACHE_DIR": folder} if cold else {}))
        assert finished.returncode == 0, finished.stderr
        return json.loads(finished.stdout), json.loads(profile.read_text()), peak


def large_photo(folder):
    Image.open(PHOTO).resize((8000, 6000)).save(path := folder / "large.png", compress_level=1)
    return path


def main(model, scratch):
    if not (model / "config.json").exists():
        synthetic.write_checkpoint(model, synthetic.config(9, 8))
    least, large, wide = minimum_budget(model, flags()), large_photo(scratch), flags(4400, 4096)
    cases = {
        "No budget": (flags(), None, PHOTO),
        "The least": (flags(), least, PHOTO),
        "The least, compiling kernels": (flags(), least, PHOTO, "What is this?", True),
        "2 GiB": (flags(), 2048 * MIB, PHOTO),
        "3 GiB": (flags(), 3072 * MIB, PHOTO),
        "The least, 48 megapixels, context full": (flags(), least, large, "x" * 1770),
        "The same with 4,096 image tokens of 4,400": (wide, minimum_budget(model, wide), large, "x" * 290),
    }
    print("| Run | Budget, MiB | Planned | Profile | Kernel | Blocks streamed | Tokens as with no budget |")
    print("|---|---:|---:|---:|---:|---:|---|")
    unbounded = None
    for name, case in cases.items():
        reply, profile, peak = run(model, *case)
        plan, unbounded = profile["plan"], unbounded or reply
        sizes = [case[1] or 0, plan["peak_bytes"], profile["measured"]["peak_bytes"], peak]
        same = str(reply["token_ids"] == unbounded["token_ids"]).lower() if case[2] == PHOTO else ""
        cells = [name, *(f"{size / MIB:,.0f}" if size else "" for size in sizes), plan["blocks"]["decoder"]["streamed"]]
        print("|", " | ".join(map(str, [*cells, same])), "|", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).absolute() if sys.argv[1:] else Path(scratch) / "model", Path(scratch))
