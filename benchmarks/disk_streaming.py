"""Decoding from disk on a CPU: against accelerate's disk offload at the same peak, and against the disk itself.

python -m benchmarks.disk_streaming [FOLDER]    # Linux. Writes 3.6 GiB there: four bf16 blocks at the real shapes.

accelerate cannot keep 4-bit weights packed, so both read bf16. "Cold" is a model larger than RAM, which is the case
for streaming: the file is dropped from the page cache before each token. "Cached" leaves it there.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.process import measured

BLOCKS, TOKENS, ROUNDS = 4, 4, 3
MIB = 2**20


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
    """The bound: one pass over the file into a buffer as large as a block, with no arithmetic."""
    from offload.bank import HostBank

    path = model / "model.safetensors"
    buffer = HostBank(path.stat().st_size // BLOCKS + 1).bytes.numpy()

    def step():
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

    return seconds_a_token(model, cold, step)


def glimmer(model, cold, budget):
    from torch import inference_mode

    from glimmer_local import load

    with load(model, device="cpu", text_only=True, context=64, vram_budget=budget) as loaded, inference_mode():
        assert loaded.plan.blocks["decoder"]["resident"] == 0
        runner, positions = loaded._engine.runner, iter(range(64))
        return seconds_a_token(model, cold, lambda: runner.step(1, next(positions)))


def accelerate(model, cold, _):
    import torch
    import transformers

    places = {f"model.language_model.layers.{block}": "disk" for block in range(BLOCKS)}
    with tempfile.TemporaryDirectory() as spare, torch.inference_mode():
        kind = transformers.AutoModelForImageTextToText
        network = kind.from_pretrained(
            model, dtype=torch.bfloat16, device_map={"": "cpu"} | places, offload_folder=spare
        )
        cache = transformers.DynamicCache(config=network.config)
        return seconds_a_token(model, cold, lambda: network(input_ids=torch.tensor([[1]]), past_key_values=cache))


def child(function, model, cold, budget=0):
    finished, peak = measured([sys.executable, "-m", __spec__.name, model, function.__name__, int(cold), budget])
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout), peak


def main(model):
    from benchmarks import synthetic
    from glimmer_local import plan

    if not (model / "config.json").exists():
        synthetic.write_checkpoint(model, synthetic.config(BLOCKS, 1, vision=synthetic.SMALL_VISION), nvfp4=False)
    least = plan(model, device="cpu", text_only=True, context=64).minimum_budget_bytes
    print("| File | Runtime | Peak, MiB | s a token | Speed against accelerate | Share of the read loop |")
    print("|---|---|---:|---:|---:|---:|")
    for cold in (True, False):
        rounds = []
        for _ in range(ROUNDS):
            theirs = child(accelerate, model, cold)
            ours = child(glimmer, model, cold, max(theirs[1], least))
            rounds.append({"accelerate": theirs, "glimmer": ours, "read loop": child(read_loop, model, cold)})
        for name in rounds[0]:
            seconds, peak = (median(one[name][field] for one in rounds) for field in (0, 1))
            ratios = [median(one[base][0] / one[name][0] for one in rounds) for base in ("accelerate", "read loop")]
            cells = f"{peak / MIB:,.0f} | {seconds:.2f} | {ratios[0]:.2f} | {ratios[1]:.0%}"
            print(f"| {'Cold' if cold else 'Cached'} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        folder, function, cold, budget = sys.argv[1:]
        print(globals()[function](Path(folder), int(cold), int(budget)))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(sys.argv[1] if sys.argv[1:] else scratch).absolute())
