from fractions import Fraction

import pytest

from glimmer_local import InputError
from glimmer_local.units import parse_budget, parse_tokens


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, 22 * 10**9) for text in ("22GB", "22gb", "22 GB", "22G", " 22g ", "22000MB", 22 * 10**9)),
        *((text, 15 * 2**30) for text in ("15GiB", "15gib", "15 GIB", "15360MiB")),
        ("21,5GB", 21_500_000_000),
        ("21.5GB", 21_500_000_000),
        ("0,125GB", 125_000_000),
        (".5GB", 500_000_000),
        ("1234567891B", 1234567891),
        ("90%", Fraction(9, 10)),
    ],
)
def test_budgets(text, expected):
    assert parse_budget(text, "--vram-budget") == expected


@pytest.mark.parametrize("text", ["22", "", "GB", "-1GB", "0GB", "101%", "22 gigs", "1,024MB", "1.2.3GB", 0, 2.5, True])
def test_what_is_not_a_budget(text):
    with pytest.raises(InputError, match="--vram-budget"):
        parse_budget(text, "--vram-budget")


def test_token_counts():
    assert [parse_tokens(text, "") for text in ("128K", "2k", "4096", 77)] == [131072, 2048, 4096, 77]
