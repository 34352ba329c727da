"""Runs the tensor-core kernel's own source on the host, built with g++ (11 or later). Each build is cached."""

import ctypes
import getpass
import hashlib
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
FLAGS = ["-std=c++17", "-w", "-shared", "-fPIC", "-fno-strict-aliasing"]
ENTRIES = """
extern "C" void enter_arrange(const Arguments* args) { arrange(*args); }
extern "C" void enter_product(const Arguments* args) { product(*args); }
extern "C" int argument_bytes() { return sizeof(Arguments); }
"""

_running = threading.Lock()  # the runtime has one set of fibers


class KernelFault(RuntimeError):
    pass


def run(files, kernel, blocks, threads, argument, ranges):
    """`files` are the source's (name, text), the main one first. It may touch only `ranges`, of (address, bytes)."""
    allowed = (ctypes.c_uint64 * (2 * len(ranges)))(*(number for one in ranges for number in one))
    with _running:
        runtime, library = _runtime(), _kernels(files)
        assert library.argument_bytes() == len(argument), "Python and CUDA lay out the argument differently"
        failure = runtime.run_grid(library[f"enter_{kernel}"], argument, blocks, threads, allowed, len(ranges))
    if failure:
        raise KernelFault(f"{kernel}: {failure.decode()}")


@cache
def _runtime():
    library = ctypes.CDLL(_built({"main.cpp": (HERE / "runtime.cpp").read_text()}, "-O3"), ctypes.RTLD_GLOBAL)
    library.run_grid.restype = ctypes.c_char_p
    return library


@cache
def _kernels(files):
    (_, main), *headers = files
    return ctypes.CDLL(_built({"main.cpp": main + ENTRIES, **dict(headers)}, "-Og"))


def _built(files, optimisation):
    files = files | {"primitives.cuh": (HERE / "primitives.cuh").read_text()}
    flags = [*FLAGS, optimisation]
    folder = Path(tempfile.gettempdir()) / f"glimmer-emulator-{getpass.getuser()}"
    path = folder / f"{hashlib.sha256(repr((files, flags)).encode()).hexdigest()[:32]}.so"
    if not path.exists():
        folder.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as work:
            for name, text in files.items():
                (Path(work) / name).write_text(text)
            built = subprocess.run(
                ["g++", *flags, "main.cpp", "-o", "out.so"], cwd=work, capture_output=True, text=True
            )
            assert built.returncode == 0, built.stderr
            (Path(work) / "out.so").replace(path)
    return str(path)
