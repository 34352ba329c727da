"""Scales that lower the squared error. Fitting a group's largest value exactly is seldom best for its other values."""

from collections.abc import Iterable

import torch
from torch import Tensor

BINS = 4096  # a table of the nearest level is several times quicker than finding it


def best_scales(groups: Tensor, candidates: Iterable[Tensor], levels: tuple[float, ...]) -> Tensor:
    """For groups [..., values], the best of some candidates [...], with ties going to the earlier."""
    reach, known = max(levels), torch.tensor(levels, device=groups.device)
    centres = (torch.arange(BINS, device=groups.device) + 0.5) * (2 * reach / BINS) - reach
    nearest = known[(centres[:, None] - known).abs().argmin(1)]
    best, least = torch.zeros_like(groups[..., 0]), torch.full_like(groups[..., 0], torch.inf)
    for scales in candidates:
        ratios = groups / scales[..., None].clamp(min=torch.finfo(torch.float32).tiny)
        bins = (ratios * (BINS / 2 / reach)).add_(BINS / 2).clamp_(0, BINS - 1).int()
        error = ratios.sub_(nearest.index_select(0, bins.flatten()).view_as(ratios)).norm(dim=-1) * scales
        best, least = torch.where(error < least, scales, best), torch.fmin(error, least)
    return best
