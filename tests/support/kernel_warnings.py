"""A pytest plugin that fails any test which meets a KernelWarning that it does not expect.

A kernel that fails its check is replaced by its reference, which would then pass every comparison.

A test expects the warning with `pytest.warns`, or with any warning filter of its own, such as
`warnings.catch_warnings(action="always")` around a command. For a subprocess, it sets PYTHONWARNINGS to "".
"""

import os
import warnings
from unittest import mock

import pytest

# The pattern matches every message. It tells our filter from those that a test or the product sets.
ANY_MESSAGE = "(?#unexpected)"
# Python reads PYTHONWARNINGS before it can import KernelWarning, so there we name its base class and its first words.
MESSAGE_STARTS = ("The", "CUDA graphs")
SUBPROCESS_FILTERS = ",".join(f"error:{start}:RuntimeWarning" for start in MESSAGE_STARTS)


def pytest_collection_finish(session):
    """The filter imports torch, so it is set no sooner than this, and never in the process that directs the workers."""
    session.config.addinivalue_line("filterwarnings", f"error:{ANY_MESSAGE}:quantized.kernels.verify.KernelWarning")
    os.environ["PYTHONWARNINGS"] = SUBPROCESS_FILTERS


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Commands and the server catch whatever is raised, so each unexpected warning is also noted as it is made."""
    from quantized.kernels.verify import KernelWarning

    unexpected = []

    def note_if_unexpected(warning, message):
        if _is_unexpected(KernelWarning):
            unexpected.append(message)

    with mock.patch.object(KernelWarning, "__init__", note_if_unexpected):
        result = yield
    if unexpected:
        pytest.fail(f"Unexpected KernelWarning: {unexpected[0]}", pytrace=False)
    return result


def _is_unexpected(category):
    """Whether our filter comes before any other that takes every warning of this category."""
    for _action, message, filtered_category, module, _line in warnings.filters:
        if not issubclass(category, filtered_category) or module is not None:
            continue
        if message is None:
            return False
        if message.pattern == ANY_MESSAGE:
            return True
    return False
