"""From the budgets that the user named, or did not, to numbers of bytes."""

import warnings
from dataclasses import dataclass
from fractions import Fraction

from glimmer_local.errors import GlimmerWarning, InputError
from glimmer_local.options import LoadOptions
from glimmer_local.planning.target import Target
from glimmer_local.units import GIB, MIB, format_bytes, parse_budget
from offload import ram
from offload.meter import Meter

MARGIN_BYTES = 512 * MIB
HOST_MARGIN_BYTES = 4 * GIB  # pinned memory cannot be swapped out, and CUDA's libraries and images need RAM too


@dataclass(frozen=True)
class Budgets:
    device_bytes: int
    host_bytes: int  # for banks. A CPU has none: what is not resident is read from disk.
    all_that_is_free: bool  # so asking for more would not help


def resolve_budgets(options: LoadOptions, target: Target, meter: Meter | None) -> Budgets:
    """Without a meter, the device is a GPU that is not here."""
    asked = None if options.vram_budget is None else parse_budget(options.vram_budget, "--vram-budget")
    if meter:
        device, all_free = _within(asked, "--vram-budget", *meter.capacity(), MARGIN_BYTES)
    elif isinstance(asked, int):
        device, all_free = asked, False
    else:
        raise InputError(f"There is no {target.where} here to measure. Give a size, such as --vram-budget 22GB.")
    if not target.is_cuda or target.shares_ram:
        return Budgets(device, 0, all_free)
    asked = None if options.host_budget is None else parse_budget(options.host_budget, "--host-budget", zero=True)
    return Budgets(device, _within(asked, "--host-budget", *ram.capacity(), HOST_MARGIN_BYTES)[0], all_free)


def _within(asked: int | Fraction | None, flag: str, free: int, total: int, margin: int) -> tuple[int, bool]:
    """Past what is free, Windows pages GPU memory out without a word, and Linux kills the process."""
    if asked is not None and (nbytes := int(asked * total) if isinstance(asked, Fraction) else asked) <= free:
        return nbytes, False
    usable = max(0, free - margin)
    if asked is not None:
        message = f"{flag} is {format_bytes(nbytes)}, but only {format_bytes(free)} is free."
        warnings.warn(f"{message} It is lowered to {format_bytes(usable)}.", GlimmerWarning, stacklevel=2)
    return usable, True
