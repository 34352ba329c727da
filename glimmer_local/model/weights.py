"""How a model asks for weights, and how it receives them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from quantized.formats.matrix import Matrix
from quantized.kernels.fused import Launch
from quantized.kernels.products import BindableMatmul, bindable, bound_products
from quantized.kernels.reference import Matmul


@dataclass(frozen=True)
class Unit:
    """Weights that are used together, and so share a bank. Their checkpoint names are `prefix` plus the key."""

    prefix: str
    matrices: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # modules, in any format
    tensors: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # plain floats: norms, biases, tables
    sensitive: frozenset[str] = frozenset()  # modules whose inputs should not be rounded to 8 bits
    stacks: tuple[tuple[str, ...], ...] = ()  # modules that share an input, in the order in which they are bound


@dataclass(frozen=True)
class Linear:
    matmul: Matmul  # a kernel, or any plain function
    matrix: Matrix
    interleaved_heads: int = 0  # if the matrix's rows are in llama.cpp's order for rope

    @cached_property
    def kernel(self) -> BindableMatmul:
        return bindable(self.matmul)

    def __call__(self, x: Tensor) -> Tensor:
        out = self.matmul(x, self.matrix)
        return out.view(len(x), self.interleaved_heads, -1, 2).mT.flatten(1) if self.interleaved_heads else out


@dataclass(frozen=True)
class Weights:
    """A unit, ready to use. These may be views of a streaming slot, so keep none beyond the block's turn."""

    products: Mapping[str, Linear]
    tensors: Mapping[str, Tensor]

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can hold what `bind` gives for up to 256 rows."""
        return all(product.kernel.capturable for product in self.products.values())

    def linear(self, module: str, x: Tensor) -> Tensor:
        """x [rows, inputs] -> a new tensor [rows, outputs]."""
        out = self.products[module](x)
        bias = self.tensors.get(f"{module}.bias")
        return out if bias is None else out.add_(bias)

    def bind(self, x: Tensor, outputs: Mapping[str, Tensor]) -> list[Launch]:
        """For any number of rows, with x and the outputs contiguous. It adds no bias, and interleaved heads stay so."""
        products = [(self.products[module], out) for module, out in outputs.items()]
        return bound_products(x, [(product.kernel, product.matrix, out) for product, out in products])
