"""A process's GPU memory is what torch's allocator holds, which can be capped, and the context, which cannot."""

import os
from contextlib import suppress

import pynvml
import torch
from torch import cuda

# An estimate for where the driver has no figure for each process: Windows, WSL2 and most containers.
ASSUMED_OUTSIDE_BYTES = 576 << 20
LATE_KERNEL_BYTES = 32 << 20  # CUDA loads a kernel at its first launch, so the context grows after it is measured


def resident_threads(where: torch.device) -> int:
    """How many the card can run at once."""
    card = cuda.get_device_properties(where)
    return int(card.multi_processor_count * card.max_threads_per_multi_processor)


class CudaMeter:
    def __init__(self, where: torch.device) -> None:
        self._where, self._card = where, None
        self._total = cuda.mem_get_info(where)[1]  # which also creates the context
        self._former_share = cuda.get_per_process_memory_fraction(where)
        self._outside = ASSUMED_OUTSIDE_BYTES
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            # By UUID, since CUDA_VISIBLE_DEVICES renumbers cards for CUDA but not for NVML.
            self._card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{cuda.get_device_properties(where).uuid}")
        self.source = "nvml" if self._driver_bytes() else "allocator"
        cuda.reset_peak_memory_stats(where)

    def capacity(self) -> tuple[int, int]:
        return min(cuda.mem_get_info(self._where)[0] + self.used_bytes(), self._total), self._total

    def used_bytes(self) -> int:
        reserved = cuda.memory_reserved(self._where)
        driver = self._driver_bytes() if self.source == "nvml" else None
        if driver and reserved == cuda.memory_reserved(self._where):  # or else another thread allocated meanwhile
            self._outside = driver - reserved
        return reserved + self._outside

    def recent_peak_bytes(self) -> int:
        used, most_reserved = self.used_bytes(), cuda.max_memory_reserved(self._where)
        cuda.reset_peak_memory_stats(self._where)
        return max(used, most_reserved + self._outside)

    def hold(self, budget_bytes: int) -> None:
        self.used_bytes()
        allowed = budget_bytes - self._outside - LATE_KERNEL_BYTES
        cuda.set_per_process_memory_fraction(min(max(allowed / self._total, 0.0), 1.0), self._where)

    def trim(self) -> None:
        cuda.empty_cache()

    def close(self) -> None:
        cuda.empty_cache()
        cuda.set_per_process_memory_fraction(self._former_share, self._where)

    def _driver_bytes(self) -> int | None:
        with suppress(pynvml.NVMLError):
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self._card) if self._card else ():
                if process.pid == os.getpid():
                    return int(process.usedGpuMemory or 0)
        return None
