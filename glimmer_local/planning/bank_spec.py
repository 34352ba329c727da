"""Matches what a unit of the model needs with what the checkpoint holds, and lays out its bank."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from glimmer_local.checkpoint.formats import find_floats, find_matrix, storage
from glimmer_local.checkpoint.tensors import Index, StoredTensor
from glimmer_local.errors import CheckpointError
from glimmer_local.model.weights import Linear, Unit, Weights
from offload.bank import Layout
from offload.device import Device, Queue
from offload.disk import DiskBank, Extent
from offload.streamer import transfer
from quantized.formats.dense import Dense
from quantized.formats.matrix import Format, Matrix
from quantized.kernels.select import Kernels


@dataclass(frozen=True)
class BankSpec:
    unit: Unit
    layout: Layout
    formats: dict[str, Format]  # of each module, in the bank
    stored: DiskBank  # the bank's bytes that come straight from the checkpoint
    to_pack: dict[str, StoredTensor]  # the dense source of each module that is quantized at load
    interleaved_heads: dict[str, int]  # of each module whose outputs must be put in order
    sources: frozenset[str]  # the checkpoint tensors that it accounts for

    def fill(self, device: Device, buffer: Tensor) -> None:
        device.wait(Queue.COMPUTE, transfer(device, self.stored, buffer))
        matrices = self.matrices(buffer)
        for module, source in self.to_pack.items():
            try:
                self.formats[module].pack(matrices[module], source.rows)
            except ValueError as error:
                raise cannot_quantize(self.unit.prefix + module, source, error) from error

    def matrices(self, buffer: Tensor) -> dict[str, Matrix]:
        views, shapes = self.layout.views(buffer), self.unit.matrices
        return {
            module: Matrix(format, shapes[module], {n: views[f"{module}.{n}"] for n in format.storage(*shapes[module])})
            for module, format in self.formats.items()
        }

    def launch_stacks(self) -> list[tuple[Format, tuple[int, ...], int]]:
        """Each launch's format, the rows of each of its matrices, and their columns."""
        shapes = self.unit.matrices
        stacked = {module for stack in self.unit.stacks for module in stack}
        alone = [(module,) for module in shapes if module not in stacked]
        launches = []
        for stack in (*self.unit.stacks, *alone):
            for format, modules in groupby(stack, self.formats.__getitem__):
                rows = tuple(shapes[module][0] for module in modules)
                launches.append((format, rows, shapes[stack[0]][1]))
        return launches

    def weights(self, buffer: Tensor, kernels: Kernels) -> Weights:
        products = {}
        for module, matrix in self.matrices(buffer).items():
            matmul = kernels.matmul_for(matrix.format, matrix.shape[1], module in self.unit.sensitive)
            products[module] = Linear(matmul, matrix, self.interleaved_heads[module])
        return Weights(products, {name: self.layout.fields[name].view(buffer) for name in self.unit.tensors})


def matrices_of(bank_specs: Iterable[BankSpec]) -> set[tuple[Format, tuple[int, int]]]:
    return {
        (format, bank_spec.unit.matrices[module])
        for bank_spec in bank_specs
        for module, format in bank_spec.formats.items()
    }


def make_bank_spec(unit: Unit, index: Index, pack_as: Format | None = None) -> BankSpec:
    """With `pack_as`, the unit's dense matrices are quantized to that format while loading."""
    kept = {name: find_floats(index, unit.prefix + name, shape) for name, shape in unit.tensors.items()}
    made: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {}
    formats, to_pack, interleaved = {}, {}, {}
    for module, shape in unit.matrices.items():
        found = find_matrix(index, unit.prefix + module, shape)
        interleaved[module] = max(tensor.interleaved_heads for tensor in found.tensors.values())
        if pack_as and isinstance(found.format, Dense):
            formats[module], to_pack[module] = pack_as, found.tensors["weight"]
            made |= {
                f"{module}.{part}": stored for part, stored in storage(pack_as, unit.prefix + module, shape).items()
            }
        else:
            formats[module] = found.format
            kept |= {f"{module}.{part}": tensor for part, tensor in found.tensors.items()}
    layout = Layout({name: (tensor.dtype, tensor.shape) for name, tensor in kept.items()} | made)
    extents = [Extent(t.file, t.offset, layout.fields[name].offset, t.nbytes) for name, t in kept.items()]
    sources = frozenset(unit.prefix + name for name in (*kept, *(f"{module}.weight" for module in to_pack)))
    return BankSpec(unit, layout, formats, DiskBank(layout.nbytes, extents), to_pack, interleaved, sources)


def cannot_quantize(module: str, source: StoredTensor, error: ValueError) -> CheckpointError:
    return CheckpointError(f"Cannot quantize {module} in {source.file.path.name}: {error}. Download it again.")
