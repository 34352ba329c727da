"""Matches what a unit of the model needs with what the checkpoint holds, and lays out its bank."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial

import torch
from torch import Tensor

from glimmer_local.checkpoint.safetensors import StoredTensor
from glimmer_local.errors import CheckpointError
from glimmer_local.model.weights import Unit, Weights
from offload.bank import Layout
from offload.device import Device, Queue
from offload.disk import DiskBank, Extent
from offload.streamer import transfer
from quantized.dense import Dense
from quantized.kernels.select import Kernels
from quantized.matrix import FLOATS, Matrix, Packable, Stored
from quantized.nvfp4 import NVFP4

Index = Mapping[str, StoredTensor]

FORMATS_READ = "glimmer reads 16- and 32-bit floats, and NVFP4 as compressed-tensors writes it."


@dataclass(frozen=True)
class Recipe:
    unit: Unit
    layout: Layout
    formats: dict[str, type[Matrix]]  # of each module, in the bank
    stored: DiskBank  # the bank's bytes that come straight from the checkpoint
    to_pack: dict[str, StoredTensor]  # the dense source of each module that is quantized at load
    sources: frozenset[str]  # the checkpoint tensors that it accounts for

    def fill(self, device: Device, buffer: Tensor) -> None:
        device.wait(Queue.COMPUTE, transfer(device, self.stored, buffer))
        matrices = self.matrices(buffer)
        for module, source in self.to_pack.items():
            matrix = matrices[module]
            assert isinstance(matrix, Packable)
            try:
                matrix.pack(source.rows)
            except ValueError as error:
                raise CheckpointError(f"Cannot quantize {self.unit.prefix}{module}: {error}.") from error

    def matrices(self, buffer: Tensor) -> dict[str, Matrix]:
        views = self.layout.views(buffer)
        return {
            module: kind(**{field.name: views[f"{module}.{field.name}"] for field in fields(kind)})  # type: ignore[arg-type]
            for module, kind in self.formats.items()
        }

    def weights(self, buffer: Tensor, kernels: Kernels) -> Weights:
        products = {
            module: partial(kernels.matmul_for(matrix, module in self.unit.sensitive), matrix=matrix)
            for module, matrix in self.matrices(buffer).items()
        }
        return Weights(products, {name: self.layout.fields[name].view(buffer) for name in self.unit.tensors})


def make_recipe(unit: Unit, index: Index, pack_as: type[Packable] | None = None) -> Recipe:
    """With `pack_as`, the unit's dense matrices are quantized to that format while loading."""
    kept = {name: find(index, unit.prefix + name, Stored(FLOATS, shape)) for name, shape in unit.tensors.items()}
    made: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {}
    formats: dict[str, type[Matrix]] = {}
    to_pack: dict[str, StoredTensor] = {}
    for module, shape in unit.matrices.items():
        name = unit.prefix + module
        kind = _stored_format(index, name)
        found = {part: find(index, f"{name}.{part}", wanted) for part, wanted in _storage(kind, name, shape).items()}
        if pack_as and kind is Dense:
            formats[module], to_pack[module] = pack_as, found["weight"]
            made |= {f"{module}.{part}": (s.dtypes[0], s.shape) for part, s in _storage(pack_as, name, shape).items()}
        else:
            formats[module] = kind
            kept |= {f"{module}.{part}": tensor for part, tensor in found.items()}
    layout = Layout({name: (tensor.dtype, tensor.shape) for name, tensor in kept.items()} | made)
    extents = [Extent(t.file, t.offset, layout.fields[name].offset, t.nbytes) for name, t in kept.items()]
    sources = frozenset(unit.prefix + name for name in (*kept, *(f"{module}.weight" for module in to_pack)))
    return Recipe(unit, layout, formats, DiskBank(layout.nbytes, extents), to_pack, sources)


def find(index: Index, name: str, wanted: Stored) -> StoredTensor:
    if (tensor := index.get(name)) is None:
        raise CheckpointError(f"The checkpoint has no tensor {name}. Check that its download is complete.")
    if tensor.dtype not in wanted.dtypes:
        dtype = str(tensor.dtype).removeprefix("torch.")
        raise CheckpointError(f"{name} in {tensor.file.path.name} is stored as {dtype}. {FORMATS_READ}")
    if (tensor.shape or (1,)) != wanted.shape:
        raise CheckpointError(
            f"{name} in {tensor.file.path.name} has the shape {list(tensor.shape)}, but config.json implies "
            f"{list(wanted.shape)}. Check that both come from the same model."
        )
    return tensor


def _stored_format(index: Index, module: str) -> type[Matrix]:
    """Chosen for each module from the tensors present, since releases mix formats."""
    return NVFP4 if f"{module}.weight_packed" in index or f"{module}.weight_global_scale" in index else Dense


def _storage(kind: type[Matrix], module: str, shape: tuple[int, int]) -> dict[str, Stored]:
    try:
        return kind.storage(*shape)
    except ValueError as error:
        raise CheckpointError(f"{module} cannot be packed: {error}.") from error
