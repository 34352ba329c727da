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
def test_a_budget_is_read_in_any_usual_spelling(text, expected):
    assert parse_budget(text, "--vram-budget") == expected


@pytest.mark.parametrize("text", ["22", "", "GB", "-1GB", "0GB", "101%", "22 gigs", "1,024MB", "1.2.3GB", 0, 2.5, True])
def test_a_bad_budget_is_refused_with_the_flags_name(text):
    with pytest.raises(InputError, match="--vram-budget"):
        parse_budget(text, "--vram-budget")


@pytest.mark.parametrize(("text", "expected"), [("128K", 131072), ("2k", 2048), ("4096", 4096), (77, 77)])
def test_a_token_count_is_read_with_k_as_1024(text, expected):
    assert parse_tokens(text, "--context") == expected
