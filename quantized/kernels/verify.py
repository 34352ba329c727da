"""No fast kernel is trusted until it has matched its twin on the machine at hand."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor

Kernel = TypeVar("Kernel", bound=Callable[..., Tensor])

TOLERANCE = 0.03  # relative error; rounding to int8 or bfloat16 gives under 0.01, and a wrong index about 1


class KernelWarning(RuntimeWarning):
    """A fast kernel was replaced by its twin. Results are still right."""


def verified(name: str, build: Callable[[], Kernel], twin: Kernel, samples: Iterable[tuple[Any, ...]]) -> Kernel:
    """The kernel that `build` returns if it agrees with `twin` on every sample, or else `twin`, with a warning."""
    try:
        kernel = build()
        for sample in samples:
            expected = twin(*sample).float()
            error = float((kernel(*sample).float() - expected).norm() / expected.norm())
            if not error <= TOLERANCE:
                raise ArithmeticError(f"relative error {error:.2g}")
    except Exception as failure:  # compilers and drivers raise all kinds
        reason = f"{type(failure).__name__}: {failure}".strip().splitlines()[0][:200]
        message = f"The {name} kernel failed its check ({reason}). Using plain PyTorch, which is slower."
        warnings.warn(message, KernelWarning, stacklevel=2)
        return twin
    return kernel
