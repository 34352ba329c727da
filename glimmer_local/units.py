"""Sizes as people write them. GB is 10^9 and GiB is 2^30."""

import re
from fractions import Fraction

from glimmer_local.errors import InputError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


def parse_budget(size: str | int, flag: str, zero: bool = False) -> int | Fraction:
    """Bytes, or a share of the device for a percentage. An integer from Python is a number of bytes."""
    if type(size) is int and size > 0:
        return size
    if zero and re.fullmatch(r"0\s*([kmgt]i?)?b?%?", str(size).strip().lower()):
        return 0
    match = re.fullmatch(r"(\d{0,15}[.,]?\d{1,15})\s*([a-z]+|%)", str(size).strip().lower())
    if not match or match[2] not in (*_UNITS, "%"):
        raise InputError(f"{flag} needs a size with a unit, such as 22GB, 15GiB or 90%, not {size!r}.")
    if re.fullmatch(r"[1-9]\d*,\d{3}", match[1]):
        whole, decimal = (match[0].upper().replace(",", mark) for mark in ("", "."))
        raise InputError(f"{flag} {size} is ambiguous. Write {whole} or {decimal}.")
    number = Fraction(match[1].replace(",", "."))
    if number == 0 or (match[2] == "%" and number > 100):
        raise InputError(f"{flag} must be above zero and at most 100% of the memory, not {size}.")
    return number / 100 if match[2] == "%" else int(number * _UNITS[match[2]])


def parse_tokens(count: str | int, flag: str) -> int:
    match = re.fullmatch(r"(\d{1,12})\s*([km]?)", str(count).strip().lower())
    if not match or not int(match[1]):
        raise InputError(f"{flag} needs a number of tokens, such as 8192 or 128K, not {count!r}.")
    return int(match[1]) * {"": 1, "k": KIB, "m": MIB}[match[2]]


def format_bytes(nbytes: float) -> str:
    if abs(nbytes) >= GIB:
        return f"{nbytes / GIB:.2f} GiB"
    if not nbytes:
        return "0"
    return f"{nbytes / MIB:.0f} MiB" if abs(nbytes) >= MIB else f"{nbytes / KIB:.0f} KiB"


def as_budget(nbytes: int) -> str:
    """A flag's value that is at least this many bytes."""
    return f"{-(-nbytes // MIB)}MiB"
