"""From the user's budget to a plan that fits it."""

from fractions import Fraction

import psutil
import torch

from glimmer_local.engine.target import Target
from glimmer_local.errors import DoesNotFitError
from glimmer_local.units import MIB, as_budget, format_bytes, parse_budget
from offload.meter import resident_set_bytes
from offload.plan import Footprint, Plan, minimum_budget_bytes, plan

MARGIN_BYTES = 512 * MIB


def resolve_budget(asked: str | int | None, target: Target) -> int:
    if target.is_cuda:
        free, total = torch.cuda.mem_get_info(target.where)
    else:
        memory = psutil.virtual_memory()
        free, total = memory.available + resident_set_bytes(), memory.total
    if asked is None:
        return int(free - MARGIN_BYTES)
    budget = parse_budget(asked, "--vram-budget")
    return int(budget * total) if isinstance(budget, Fraction) else budget


def plan_within(footprint: Footprint, budget_bytes: int) -> Plan:
    if found := plan(footprint, budget_bytes):
        return found
    least = minimum_budget_bytes(footprint)
    raise DoesNotFitError(
        f"This model needs at least {format_bytes(least)}, and the budget is {format_bytes(budget_bytes)}. "
        f"Use --vram-budget {as_budget(least)}, or lower --context."
    )
