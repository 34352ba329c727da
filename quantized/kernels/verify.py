"""No fast kernel is trusted until it has matched its reference on the machine at hand."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor

Kernel = TypeVar("Kernel", bound=Callable[..., Tensor | tuple[Tensor, ...]])

TOLERANCE = 0.03  # relative error; rounding to int8 or bfloat16 gives under 0.01, and a wrong index about 1


class KernelWarning(RuntimeWarning):
    """A fast kernel was replaced by a slower one, or by its reference. Results are still right."""


def verified(name: str, build: Callable[[], Kernel], reference: Kernel, samples: Iterable[tuple[Any, ...]]) -> Kernel:
    """The kernel that `build` returns if it matches on every sample, or else `reference`, with a warning."""
    try:
        kernel = build()
        for sample in samples:
            for found, expected in zip(_outputs(kernel(*sample)), _outputs(reference(*sample)), strict=True):
                if not (error := relative_error(found, expected)) <= TOLERANCE:
                    raise ArithmeticError(f"relative error {error:.2g}")
    except Exception as failure:  # compilers and drivers raise all kinds
        message = f"The {name} kernel failed its check ({reason_of(failure)}). Using a slower one."
        warnings.warn(message, KernelWarning, stacklevel=2)
        return reference
    return kernel


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def reason_of(failure: Exception) -> str:
    return f"{type(failure).__name__}: {failure}".strip().splitlines()[0][:200]


def _outputs(result: Tensor | tuple[Tensor, ...]) -> list[Tensor]:
    return list(result) if isinstance(result, tuple) else [result]
