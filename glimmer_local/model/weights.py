"""How a model asks for weights, and how it receives them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Unit:
    """Weights that are used together, and so share a bank. Their checkpoint names are `prefix` plus the key."""

    prefix: str
    matrices: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # modules, in any format
    tensors: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # plain floats: norms, biases, tables
    sensitive: frozenset[str] = frozenset()  # modules whose inputs should not be rounded to 8 bits


@dataclass(frozen=True)
class Weights:
    """A unit, ready to use. These may be views of a streaming slot, so keep none beyond the block's turn."""

    products: Mapping[str, Callable[[Tensor], Tensor]]
    tensors: Mapping[str, Tensor]

    def linear(self, module: str, x: Tensor) -> Tensor:
        """x [rows, inputs] -> a new tensor [rows, outputs]."""
        out = self.products[module](x)
        bias = self.tensors.get(f"{module}.bias")
        return out if bias is None else out.add_(bias)
