"""A KernelWarning fails a test that does not expect it, wherever it arises."""

import sys
from unittest import mock

import pytest

from quantized.kernels.verify import KernelWarning
from tests.support.commands import process

INNER_TESTS = """
import warnings

import pytest
import typer
from typer.testing import CliRunner

from cli.render.terminal import command
from quantized.kernels.verify import KernelWarning

app = typer.Typer()


def fall_back():
    warnings.warn("A kernel failed its check.", KernelWarning)


@app.command()
def fall_back_in_a_command():
    with command(debug=False):
        fall_back()


@pytest.fixture(scope="module")
def model():
    fall_back()


def test_in_the_test():
    fall_back()


def test_in_a_fixture(model):
    pass


def test_in_a_command_whose_result_is_ignored():
    CliRunner().invoke(app)


def test_expected_in_the_test():
    with pytest.warns(KernelWarning):
        fall_back()


def test_expected_in_a_command():
    with warnings.catch_warnings(action="always"):
        assert "Warning: A kernel failed" in CliRunner().invoke(app).stderr
"""


def test_only_the_tests_that_expect_a_kernel_warning_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    path = tmp_path / "test_falling_back.py"
    path.write_text(INNER_TESTS)
    failures = {}

    class Recorder:
        def pytest_runtest_logreport(self, report):
            if report.failed:
                failures[report.head_line] = report.longreprtext

    flags = ["-p", "tests.support.kernel_warnings", "-p", "no:cacheprovider", "--import-mode=importlib", "-s"]
    with mock.patch.object(KernelWarning, "__init__", RuntimeWarning.__init__):  # Hide them from the outer run.
        pytest.main([str(path), *flags], plugins=[Recorder()])
    assert set(failures) == {"test_in_the_test", "test_in_a_fixture", "test_in_a_command_whose_result_is_ignored"}
    for report in failures.values():
        assert "KernelWarning: A kernel failed its check." in report


def test_a_kernel_that_falls_back_ends_a_subprocess():
    code = "from quantized.kernels.verify import verified; verified('absent', lambda: 1 / 0, None, [])"
    result = process([sys.executable, "-c", code])
    assert result.returncode == 1
    assert "KernelWarning: The absent kernel failed its check" in result.stderr
