"""Times launches as a graph would run them: back to back, with none of Python's time between them.

A spinning kernel holds the stream while they are queued. A real graph would leave behind a stream and a memory pool,
and a second workspace for cuBLAS.
"""

from collections.abc import Sequence

import torch
from torch import cuda

from quantized.kernels.fused import Launch

HEAD_START_CYCLES = 4_000_000  # about 2 ms. It is doubled whenever the host needs longer.
REPEATS = 3
MOST_ATTEMPTS = 8


def seconds_each(launches: Sequence[Launch], device: torch.device) -> float | None:
    """The mean of the fastest run. None if the host never gets ahead, as under CUDA_LAUNCH_BLOCKING."""
    cycles = HEAD_START_CYCLES
    milliseconds: list[float] = []
    with cuda.device(device):
        for _ in range(MOST_ATTEMPTS):
            start = cuda.Event(enable_timing=True)
            end = cuda.Event(enable_timing=True)
            cuda._sleep(cycles)
            start.record()
            for launch in launches:
                launch()
            end.record()
            queued_in_time = not start.query()
            end.synchronize()
            if queued_in_time:
                milliseconds.append(start.elapsed_time(end))
            else:
                cycles *= 2
            if len(milliseconds) == REPEATS:
                break
    return min(milliseconds) / 1000 / len(launches) if milliseconds else None
