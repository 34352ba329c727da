"""With only two key heads, attention must be split along the sequence to fill a device, and then put together."""

from torch import Tensor

from quantized.kvarn import TILE

MAX_SPLITS = 64
MAX_ROWS = 16  # A token and a chain of its drafts. More rows are better served by the kernels for prefill.


def split_count(keys: int, wanted: int = MAX_SPLITS) -> int:
    return min(-(-keys // TILE), wanted, MAX_SPLITS)


def merged(out: Tensor, best: Tensor, total: Tensor, group: int, rows: int) -> tuple[Tensor, Tensor]:
    """From each split's weighted sum [splits, heads, queries, size], its highest score and its total weight.

    The highest score has a weight of 1, so the floor on a total matters only to a query that saw no key.
    """
    highest = best.amax(0)
    fade = (best - highest).exp_()
    total = total.mul_(fade).sum(0).clamp_(min=0.5)
    results = out.mul_(fade[..., None]).sum(0).div_(total[..., None]), total.log_().add_(highest)
    out, total = (result[:, : group * rows].unflatten(1, (group, rows)) for result in results)
    return out, total
