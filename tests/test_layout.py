"""What import-linter cannot say of the layout. Its contracts, in pyproject.toml, hold the order of imports."""

from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGES = ("cli", "glimmer_local", "offload", "quantized")
MOST_MODULES = 16


def test_no_folder_has_more_than_16_modules():
    modules = [path for tree in (*PACKAGES, "benchmarks", "tests") for path in (ROOT / tree).rglob("*.py")]
    counts = Counter(path.parent for path in modules)
    assert [folder for folder, count in counts.items() if count > MOST_MODULES] == []


def test_each_folder_of_tests_mirrors_one_of_source():
    tests = [path for package in PACKAGES for path in (ROOT / "tests" / package).rglob("test_*.py")]
    mirrored = {ROOT / path.parent.relative_to(ROOT / "tests") for path in tests}
    assert len(mirrored) > len(PACKAGES)
    assert [folder for folder in mirrored if not folder.is_dir()] == []
