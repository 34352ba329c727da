import sys

import pytest

import glimmer_local
from tests.support.commands import process


def test_every_exported_name_exists():
    assert [name for name in glimmer_local.__all__ if not hasattr(glimmer_local, name)] == []


def test_a_name_that_is_not_exported_is_an_attribute_error():
    with pytest.raises(AttributeError, match="Modle"):
        _ = glimmer_local.Modle


def test_importing_the_package_imports_nothing_heavy():
    result = process([sys.executable, "-c", "import sys, glimmer_local; print(*sys.modules)"])
    imported = set(result.stdout.split())
    assert "glimmer_local" in imported, result.stderr
    assert not imported & {"torch", "numba", "numpy", "PIL", "huggingface_hub"}
