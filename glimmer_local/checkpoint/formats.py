"""Tells each module's format from the tensors present, since releases mix formats and their configs do not say how."""

import json
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from glimmer_local.checkpoint.source import damaged
from glimmer_local.checkpoint.tensors import Index, StoredTensor
from glimmer_local.errors import CheckpointError
from quantized.formats import nf4
from quantized.formats.dense import Dense
from quantized.formats.fp8 import FP8
from quantized.formats.int4 import Int4
from quantized.formats.matrix import FLOATS, Format, Stored
from quantized.formats.nvfp4 import NVFP4, ModelOptNVFP4

FORMATS_READ = "glimmer reads floats, NVFP4, FP8, symmetric INT4, and bitsandbytes' NF4 and FP4."
# What a weight-only runtime has no use for: scales for activations and caches, and what it knows or can work out.
UNUSED_SUFFIXES = (
    *(".input_global_scale", ".input_scale", ".k_scale", ".v_scale", ".inv_freq", ".weight_shape"),
    *(".weight.quant_map", ".bitsandbytes__nf4", ".bitsandbytes__fp4"),
)


@dataclass(frozen=True)
class StoredMatrix:
    format: Format
    tensors: dict[str, StoredTensor]


def find_matrix(index: Index, module: str, shape: tuple[int, int]) -> StoredMatrix:
    def part(name: str) -> StoredTensor | None:
        return index.get(f"{module}.{name}")

    weight, packed, scale = part("weight"), part("weight_packed"), part("weight_scale")
    scale_dtype, scale_shape = float_dtype(scale), scale.shape if scale else ()
    format: Format
    if weight and weight.format:
        format = weight.format
    elif packed and packed.dtype == torch.int32 and not part("weight_global_scale"):
        runs = scale_shape[1] if len(scale_shape) == 2 and scale_shape[1] else 1
        format = Int4(shape[1] // runs if runs > 1 else None, scale_dtype)
    elif packed or part("weight_global_scale"):
        format = NVFP4()
    elif absmax := part(nf4.SCALES):
        format, index = _bitsandbytes(index, module, shape, absmax)
    elif part("weight_scale_2") or (weight and scale and weight.dtype == torch.uint8):
        format = ModelOptNVFP4()
    elif weight and weight.dtype == torch.float8_e4m3fn:
        format = FP8(scale_dtype, per_row=len(scale_shape) == 2 and scale_shape[0] > 1)
    else:
        format = Dense(float_dtype(weight))
    wanted = storage(format, module, shape).items()
    return StoredMatrix(format, {name: find(index, f"{module}.{name}", stored) for name, stored in wanted})


def find_floats(index: Index, name: str, shape: tuple[int, ...]) -> StoredTensor:
    return find(index, name, Stored(float_dtype(index.get(name)), shape))


def find(index: Index, name: str, wanted: Stored) -> StoredTensor:
    if (tensor := index.get(name)) is None:
        files = ", ".join(sorted({tensor.file.path.name for tensor in index.values()}))
        raise CheckpointError(f"There is no tensor {name} in {files}. Check that the download is complete.")
    if tensor.dtype != wanted.dtype:
        kind = type(tensor.format).__name__ if tensor.format else str(tensor.dtype).removeprefix("torch.")
        raise CheckpointError(f"{name} in {tensor.file.path.name} is stored as {kind}. {FORMATS_READ}")
    if tensor.shape != wanted.shape and (wanted.shape != (1,) or set(tensor.shape) - {1}):
        raise CheckpointError(
            f"{name} in {tensor.file.path.name} has the shape {list(tensor.shape)}, but the model's settings imply "
            f"{list(wanted.shape)}. Check that all of its files come from the same model."
        )
    return replace(tensor, shape=wanted.shape)


def storage(format: Format, module: str, shape: tuple[int, int]) -> dict[str, Stored]:
    try:
        return format.storage(*shape)
    except ValueError as error:
        raise CheckpointError(f"{module} cannot be packed: {error}. Use another format.") from error


def float_dtype(tensor: StoredTensor | None) -> torch.dtype:
    return tensor.dtype if tensor and tensor.dtype in FLOATS else FLOATS[0]


def _bitsandbytes(index: Index, module: str, shape: tuple[int, int], absmax: StoredTensor) -> tuple[Format, Index]:
    """The block size follows from the shapes, so that a plan needs only headers."""
    state_name = f"{module}.weight.quant_state.bitsandbytes__"
    sizes = (1 << power for power in range(5, 13))
    block = next((size for size in sizes if (-(-shape[0] * shape[1] // size),) == absmax.shape), 64)
    format = nf4.NF4("fp4" if f"{state_name}fp4" in index else "nf4", block, nested=absmax.dtype == torch.uint8)
    state = index.get(state_name + format.kind)
    state = find(index, state_name + format.kind, Stored(torch.uint8, (min(state.nbytes if state else 1, 4096),)))

    def offset(data: Tensor) -> Tensor:
        try:
            values = json.loads(data.numpy().tobytes())
            if (values["shape"], values["blocksize"], values["nested_blocksize"]) != (list(shape), block, nf4.NEST):
                raise ValueError("it does not match the tensors")
            return torch.tensor([float(values["nested_offset"])])
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise damaged(state.file.path, f"the quant_state of {module} makes no sense ({error})") from error

    own = {name: tensor for part in format.period_bytes() if (tensor := index.get(name := f"{module}.{part}"))}
    own[f"{module}.{nf4.OFFSET}"] = state.converted(offset, torch.float32, (1,))
    if codes := own.get(f"{module}.weight"):  # for sharded training, its bytes may be labelled as floats
        own[f"{module}.weight"] = replace(codes, dtype=torch.uint8, shape=(codes.nbytes, 1))
    return format, own
