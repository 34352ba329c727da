"""Compiles the CPU kernels that most tests need, before the workers start. Otherwise each would compile them again.

python -m tests.support.warm_up PART
"""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def compile_products():
    import torch

    from quantized.formats.nvfp4 import NVFP4
    from quantized.kernels.select import Kernels

    for exact in (False, True):
        kernels = Kernels(torch.device("cpu"), torch.float32, exact)
        for careful in (False, True):
            kernels.matmul_for(NVFP4(), 256, careful)


def compile_steps():
    """The fused step and the products of 16-bit weights, at the head sizes of the test models and of the toy."""
    from benchmarks import synthetic
    from glimmer_local import load

    for text in ({}, {"head_dim": 128}):
        with tempfile.TemporaryDirectory() as folder:
            synthetic.write_checkpoint(Path(folder), synthetic.small_config(4, **text), nvfp4=False)
            load(folder, device="cpu", head="exact", text_only=True).close()


PARTS = {"products": compile_products, "steps": compile_steps}


def warm_up():
    """Runs the parts side by side. A failure is left for the tests to report."""
    command = [sys.executable, "-m", "tests.support.warm_up"]
    for process in [subprocess.Popen([*command, part], cwd=ROOT) for part in PARTS]:
        process.wait()


if __name__ == "__main__":
    PARTS[sys.argv[1]]()
