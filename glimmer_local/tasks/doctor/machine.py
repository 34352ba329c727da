"""What can be told without a model in memory: versions, the device, and how fast bytes move."""

import os
import platform
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib import metadata
from pathlib import Path

import pynvml
import torch

from glimmer_local.planning.speed import Bandwidths
from glimmer_local.planning.target import Target
from glimmer_local.tasks.doctor import Check
from glimmer_local.units import MIB, format_bytes
from offload import ram
from offload.bank import HostBank

PACKAGES = ("glimmer-local", "torch", "triton", "triton-windows", "numba", "cuda-bindings", "tokenizers", "llguidance")
BLOCK_BYTES = 260 * MIB  # one of the 30B's
SLOW_LINK, SLOW_DISK = 5e9, 0.4e9  # below PCIe 3.0 with 8 lanes, and below any SSD


def versions() -> Check:
    found = [f"Python {platform.python_version()} on {platform.platform()}"]
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return Check("versions", "ok", ", ".join([*found, f"CUDA {torch.version.cuda or 'none'}"]))


def device(target: Target, chosen_by_user: bool) -> Check:
    with closing(target.meter()) as meter:
        memory = "{} free of {}".format(*map(format_bytes, meter.capacity()))
    driver = _driver()
    if target.where.type == "cuda":
        card, host = torch.cuda.get_device_properties(target.where), format_bytes(ram.capacity()[0])
        detail = f"{card.name}, sm_{card.major}{card.minor}, driver {driver}, {memory}; {host} of RAM free"
        slow = "Cards before Ampere (RTX 30) lack bfloat16 and Triton's support, and run slowly in float32."
        return Check.of("device", card.major >= 8, detail, slow, "warning")
    from quantized.kernels.cpu.vectors import instruction_set

    detail = f"CPU ({platform.machine()}, {instruction_set().name}), {torch.get_num_threads()} threads, {memory}"
    if driver and not chosen_by_user:
        remedy = "Install a CUDA build of torch that this driver supports: https://pytorch.org/get-started/locally/"
        return Check("device", "failed", f"{detail}. torch cannot use the NVIDIA card (driver {driver})", remedy)
    return Check("device", "ok", detail)


def _driver() -> str | None:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        if pynvml.nvmlDeviceGetCount():
            return str(pynvml.nvmlSystemGetDriverVersion())
    return None


def threads() -> Check:
    """After a kernel has run, since only then has Numba chosen."""
    import numba

    remedy = "Its threads and torch's compete. Unset NUMBA_THREADING_LAYER, or install an OpenMP runtime."
    return Check.of("threads", (layer := numba.threading_layer()) == "omp", f"Numba uses {layer}", remedy, "warning")


def transfers(target: Target) -> Iterator[Check]:
    rates = Bandwidths.here(target, None, None)
    for name, rate in {"memory": rates.device, "link": rates.link}.items():
        if rate.source != "measured":
            yield Check(name, "skipped", "no room for a sample" if target.is_cuda or name == "memory" else "no GPU")
            continue
        remedy = "Streamed blocks will be slow. Put the card in a slot with 16 lanes, or raise --vram-budget."
        detail = f"{rate.bytes_a_second / 1e9:,.1f} GB/s"
        yield Check.of(name, name == "memory" or rate.bytes_a_second >= SLOW_LINK, detail, remedy, "warning")


def pinning(target: Target) -> Check:
    if not target.is_cuda:
        return Check("pinning", "skipped", "no GPU")
    with closing(target.open()) as opened:
        pinned = opened.pin(HostBank(BLOCK_BYTES))
    detail = f"a bank of {format_bytes(BLOCK_BYTES)} was {'pinned' if pinned else 'refused'}"
    remedy = "Streaming works, more slowly. WSL2 and containers limit pinning: run natively, or raise --vram-budget."
    return Check.of("pinning", pinned, detail, remedy, "warning")


def disk(path: Path) -> Check:
    with path.open("rb", buffering=0) as file:
        if uncached := hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 2 * BLOCK_BYTES, os.POSIX_FADV_DONTNEED)
        buffer, nbytes, started = bytearray(16 * MIB), 0, time.perf_counter()
        while nbytes < 2 * BLOCK_BYTES and (count := file.readinto(buffer)):
            nbytes += count
        rate = nbytes / (time.perf_counter() - started)
    detail = (
        f"{rate / 1e9:.2f} GB/s over {format_bytes(nbytes)} of the model{'' if uncached else ', perhaps from a cache'}"
    )
    remedy = "Loading, and blocks that stream from disk, will be slow. Keep the model on an SSD (set HF_HOME)."
    return Check.of("disk", rate >= SLOW_DISK or nbytes < BLOCK_BYTES, detail, remedy, "warning")
