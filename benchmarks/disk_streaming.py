"""Decoding from disk on a CPU: against accelerate's disk offload at the same peak, and against the disk itself.

python -m benchmarks.disk_streaming [FOLDER]    # Linux. Writes 4.6 GiB there: four blocks at the real shapes, twice.

glimmer runs at its least budget. accelerate cannot offload packed weights, so it reads bf16 in both comparisons, and
keeps matrices in RAM until its peak is as high as glimmer's. "Cold" stands for a model larger than RAM, which is what
streaming is for: the file is dropped from the page cache before each token. "Cached" leaves it there.
"""

import json
import mmap
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import median

from benchmarks.process import measured

BLOCKS, TOKENS, ROUNDS = 4, 4, 3
MIB = 2**20
MATRIX_BYTES = 6656 * 19968 * 2


def evict(model):
    with (model / "model.safetensors").open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds_a_token(model, cold, step):
    step()  # the prompt, and whatever is done only once
    started = time.perf_counter()
    for _ in range(TOKENS):
        if cold:
            evict(model)
        step()
    return (time.perf_counter() - started) / TOKENS


def read_loop(model, cold, _):
    """The bound: four threads read a quarter of the file each, with no arithmetic."""
    path, threads = model / "model.safetensors", 4
    share = path.stat().st_size // threads
    buffers = [mmap.mmap(-1, share // BLOCKS, access=mmap.ACCESS_COPY) for _ in range(threads)]

    def read(number):
        buffers[number].madvise(mmap.MADV_HUGEPAGE)
        with path.open("rb", buffering=0) as file:
            file.seek(number * share)
            for _ in range(BLOCKS):
                file.readinto(buffers[number])

    def step():
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(read, range(threads)))

    return seconds_a_token(model, cold, step)


def glimmer(model, cold, budget):
    from torch import inference_mode

    from glimmer_local import load

    with load(model, device="cpu", text_only=True, context=64, vram_budget=budget) as loaded, inference_mode():
        assert loaded.plan.blocks["decoder"]["resident"] == 0
        runner, positions = loaded._engine.runner, iter(range(64))
        return seconds_a_token(model, cold, lambda: runner.step([1], next(positions)))


def accelerate(model, cold, kept):
    import torch
    import transformers

    kind = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        names = [
            name for name, _ in kind.from_config(transformers.AutoConfig.from_pretrained(model)).named_parameters()
        ]
    modules = sorted({name.rpartition(".")[0] for name in names})
    in_ram = [module for module in modules if "language_model" in module and ".mlp." in module][:kept]
    places = {m: "disk" if "language_model.layers" in m and m not in in_ram else "cpu" for m in modules}
    with tempfile.TemporaryDirectory() as spare, torch.inference_mode():
        network = kind.from_pretrained(model, dtype=torch.bfloat16, device_map=places, offload_folder=spare)
        cache = transformers.DynamicCache(config=network.config)
        return seconds_a_token(model, cold, lambda: network(input_ids=torch.tensor([[1]]), past_key_values=cache))


def child(function, model, cold, setting=0):
    finished, peak = measured([sys.executable, "-m", __spec__.name, model, function.__name__, int(cold), setting])
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout), peak


def main(folder):
    from benchmarks import synthetic
    from glimmer_local import plan

    models = {name: folder / name for name in ("bf16", "NVFP4")}
    for name, model in models.items():
        if not model.exists():
            synthetic.write_checkpoint(
                model, synthetic.config(BLOCKS, 1, vision=synthetic.SMALL_VISION), name != "bf16"
            )
    _, their_least = child(accelerate, models["bf16"], cold=False)
    print(
        "| File | glimmer reads | Peak, MiB | accelerate's | s a token | accelerate's | Speed-up | Of the read loop |"
    )
    print("|---|---|---:|---:|---:|---:|---:|---:|")
    for cold, (name, model) in product((True, False), models.items()):
        least, rounds = plan(model, device="cpu", text_only=True, context=64).minimum_budget_bytes, []
        for _ in range(ROUNDS):
            ours, our_peak = child(glimmer, model, cold, least)
            bound, _ = child(read_loop, model, cold)
            kept = max(0, round((our_peak - their_least) / MATRIX_BYTES))
            theirs, their_peak = child(accelerate, models["bf16"], cold, kept)
            rounds.append((our_peak / MIB, their_peak / MIB, ours, theirs, theirs / ours, bound / ours))
        cells = "{:,.0f} | {:,.0f} | {:.2f} | {:.2f} | {:.1f} | {:.0%}".format(*map(median, zip(*rounds, strict=True)))
        print(f"| {'Cold' if cold else 'Cached'} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        folder, function, cold, setting = sys.argv[1:]
        print(globals()[function](Path(folder), int(cold), int(setting)))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(sys.argv[1] if sys.argv[1:] else scratch).absolute())
