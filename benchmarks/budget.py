"""Shows whether a budget holds on a CPU, at the real block shapes, by the peak resident set that the kernel reports.

python -m benchmarks.budget [FOLDER]    # writes a 3 GiB checkpoint there if there is none
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks import synthetic
from benchmarks.process import GLIMMER, ROOT, measured
from benchmarks.report import MIB, print_header, print_row

PHOTO = ROOT / "examples" / "cat.jpg"


def flags(context="2K", image_tokens=256):
    return ["--device", "cpu", "--context", context, "--image-max-tokens", image_tokens, "--prefill-chunk", 128]


def minimum_budget(model, options):
    finished, _ = measured([*GLIMMER, "plan", "--json", "-m", model, *options])
    return json.loads(finished.stdout)["minimum_budget_bytes"]


def run(model, options, budget, image, text="What is this?", cold=False):
    """Returns a chat's reply, its memory profile and the kernel's peak. A cold run has to compile its kernels."""
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder) / "profile.json"
        command = [*GLIMMER, "chat", "--json", "-m", model, *options, "--image", image, "--max-tokens", 4]
        command += ["--memory-profile", profile]
        if budget:
            command += ["--vram-budget", f"{budget}B"]
        environment = dict(os.environ)
        if cold:
            environment["NUMBA_CACHE_DIR"] = folder
        finished, peak = measured(command, text, environment)
        assert finished.returncode == 0, finished.stderr
        return json.loads(finished.stdout), json.loads(profile.read_text()), peak


def large_photo(folder):
    path = folder / "large.png"
    Image.open(PHOTO).resize((8000, 6000)).save(path, compress_level=1)
    return path


def list_cases(model, scratch):
    """The arguments of `run` for each row of the table. A long text fills what the image leaves of the context."""
    unbounded = dict(options=flags(), budget=None, image=PHOTO)
    least = unbounded | dict(budget=minimum_budget(model, flags()))
    large = least | dict(image=large_photo(scratch), text="x" * 1770)
    wide_flags = flags(context=4400, image_tokens=4096)
    wide = large | dict(options=wide_flags, budget=minimum_budget(model, wide_flags), text="x" * 290)
    return {
        "No budget": unbounded,
        "The least": least,
        "The least, compiling kernels": least | dict(cold=True),
        "2 GiB": unbounded | dict(budget=2048 * MIB),
        "3 GiB": unbounded | dict(budget=3072 * MIB),
        "The least, 48 megapixels, context full": large,
        "The same with 4,096 image tokens of 4,400": wide,
    }


def main(model, scratch):
    if not (model / "config.json").exists():
        synthetic.write_checkpoint(model, synthetic.config(blocks=9, vision_blocks=8))
    cases = list_cases(model, scratch)
    titles = "Run", "Budget, MiB", "Planned", "Profile", "Kernel", "Blocks streamed", "Tokens as with no budget"
    print_header(*titles, text_columns=(0, 6))
    tokens = {}
    for name, case in cases.items():
        reply, profile, kernel_peak = run(model, **case)
        plan = profile["plan"]
        tokens[name] = reply["token_ids"]
        sizes = [case["budget"], plan["peak_bytes"], profile["measured"]["peak_bytes"], kernel_peak]
        size_cells = [f"{size / MIB:,.0f}" if size else "" for size in sizes]
        same_tokens = str(tokens[name] == tokens["No budget"]).lower() if case["image"] == PHOTO else ""
        print_row(name, *size_cells, plan["blocks"]["decoder"]["streamed"], same_tokens)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).absolute() if sys.argv[1:] else Path(scratch) / "model", Path(scratch))
