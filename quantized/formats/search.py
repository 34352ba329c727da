"""Scales that lower the squared error. Fitting a group's largest value exactly is seldom best for its other values."""

from collections.abc import Iterable

import torch
from torch import Tensor

BINS = 4096  # a table of the nearest level is several times quicker than finding it


def best_scales(groups: Tensor, candidates: Iterable[Tensor], levels: tuple[float, ...]) -> Tensor:
    """For groups [..., values], the best of some candidates [...], with ties going to the earlier."""
    reach = max(levels)
    nearest_level = _nearest_level_by_bin(levels, groups.device)
    best = torch.zeros_like(groups[..., 0])
    least_error = torch.full_like(best, torch.inf)
    for scales in candidates:
        ratios = groups / scales[..., None].clamp(min=torch.finfo(torch.float32).tiny)
        bins = (ratios * (BINS / 2 / reach)).add_(BINS / 2).clamp_(0, BINS - 1).int()
        ratios.sub_(nearest_level.index_select(0, bins.flatten()).view_as(ratios))
        error = ratios.norm(dim=-1) * scales
        best = torch.where(error < least_error, scales, best)
        least_error = torch.fmin(error, least_error)
    return best


def _nearest_level_by_bin(levels: tuple[float, ...], device: torch.device) -> Tensor:
    """The bins divide the range from -max(levels) to max(levels) evenly."""
    reach = max(levels)
    centres = (torch.arange(BINS, device=device) + 0.5) * (2 * reach / BINS) - reach
    table = torch.tensor(levels, device=device)
    return table[(centres[:, None] - table).abs().argmin(1)]
