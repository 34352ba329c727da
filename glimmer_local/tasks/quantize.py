"""Writes a 16-bit checkpoint again with its decoder packed, as compressed-tensors or bitsandbytes would have."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from glimmer_local.checkpoint.files import SMALL_FILES
from glimmer_local.checkpoint.safetensors import Shards
from glimmer_local.checkpoint.source import Checkpoint
from glimmer_local.checkpoint.tensors import StoredTensor
from glimmer_local.errors import GlimmerError, InputError
from glimmer_local.events import Progress
from glimmer_local.options import LoadOptions
from glimmer_local.planning.bank_spec import BankSpec, cannot_quantize
from glimmer_local.planning.model_spec import ModelSpec, read_model_spec
from glimmer_local.planning.target import Target
from glimmer_local.units import format_bytes
from quantized.formats import nf4
from quantized.formats.matrix import Matrix, Stored
from quantized.formats.nvfp4 import NVFP4, largest_magnitude

PIECE_BYTES = 16 << 20
STATE, STATE_BYTES = "weight.quant_state.bitsandbytes__nf4", 256  # JSON, padded so that its size is known beforehand
COPIED = {*SMALL_FILES, "special_tokens_map.json", "added_tokens.json", "video_preprocessor_config.json", "LICENSE"}
SHARD = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
# vLLM multiplies by each of these sets as one matrix, which has one divisor.
FUSED = [{f"self_attn.{name}_proj" for name in "qkv"}, {"mlp.gate_proj", "mlp.up_proj"}]


@dataclass(frozen=True)
class Quantized:
    path: Path
    source_bytes: int
    nbytes: int


def quantize_checkpoint(
    checkpoint: Checkpoint, destination: Path, options: LoadOptions, overwrite: bool, report: Callable[[Progress], None]
) -> Quantized:
    """One matrix is in memory at a time."""
    target = Target.choose(options)
    target.require()
    spec = read_model_spec(checkpoint, options)
    if not checkpoint.path.is_dir() or any(
        bank_spec.to_pack.keys() != bank_spec.formats.keys() for bank_spec in spec.blocks
    ):
        raise InputError(
            f"{checkpoint.path} is not a 16-bit safetensors checkpoint. Quantize the model's bf16 release."
        )
    checkpoint.template(), checkpoint.tokens()  # what would make the result unusable is found now
    packed = {f"{bank_spec.unit.prefix}{module}.weight" for bank_spec in spec.blocks for module in bank_spec.to_pack}
    copied = {name: tensor for name, tensor in checkpoint.index.items() if name not in packed}
    stored = {name: one for bank_spec in spec.blocks for name, one in _layout(bank_spec).items()}
    stored |= {name: Stored(tensor.dtype, tensor.shape) for name, tensor in copied.items()}
    total, done = sum(tensor.nbytes for tensor in checkpoint.index.values()), 0
    nbytes = sum(one.nbytes for one in stored.values())
    with _whole_folder(destination, checkpoint.path, nbytes, overwrite) as folder, torch.inference_mode():
        shards = Shards(folder, stored)
        for bank_spec in spec.blocks:
            for module, tensors in _pack_block(bank_spec, target.where):
                for part, tensor in tensors.items():
                    shards.write(f"{bank_spec.unit.prefix}{module}.{part}", [tensor.cpu()])
                report(Progress("quantize", done := done + bank_spec.to_pack[module].nbytes, total))
        for name, source in copied.items():
            shards.write(name, _pieces(source))
            report(Progress("quantize", done := done + source.nbytes, total))
        for path in checkpoint.path.iterdir():
            if path.name in COPIED and not path.name.endswith(".index.json"):
                shutil.copyfile(path, folder / path.name)
        config = checkpoint.config.values | {"quantization_config": _config(options.quantize, spec)}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")
    return Quantized(destination, total, nbytes)


def check_destination(destination: Path, overwrite: bool) -> None:
    if os.path.ismount(destination):  # which cannot be renamed
        raise InputError(f"{destination} is a mount point. Give a new folder inside it.")
    if destination.is_file():
        raise InputError(f"{destination} is a file. Give a name for a folder.")
    if not (paths := list(destination.glob("*"))):
        return
    if not overwrite:
        raise InputError(f"{destination} exists. Choose another name, or replace it with --overwrite.")
    ours = (path.is_file() and (path.name in COPIED or SHARD.fullmatch(path.name)) for path in paths)
    if not all(ours) or not (destination / "config.json").exists():
        raise InputError(f"{destination} holds more than a checkpoint, so it is not replaced. Choose another name.")


def _layout(bank_spec: BankSpec) -> dict[str, Stored]:
    layout: dict[str, Stored] = {}
    for module, format in bank_spec.formats.items():
        parts = format.storage(*bank_spec.unit.matrices[module])
        if parts.pop(nf4.OFFSET, None):
            parts |= {"weight.quant_map": Stored(torch.float32, (16,)), STATE: Stored(torch.uint8, (STATE_BYTES,))}
        layout |= {f"{bank_spec.unit.prefix}{module}.{part}": stored for part, stored in parts.items()}
    return layout


def _pack_block(bank_spec: BankSpec, device: torch.device) -> Iterator[tuple[str, dict[str, Tensor]]]:
    shapes, sources, largest = bank_spec.unit.matrices, bank_spec.to_pack, {}
    try:
        for module, format in bank_spec.formats.items():
            if isinstance(format, NVFP4):
                largest[module] = float(largest_magnitude(sources[module].rows, shapes[module], device))
        for module, format in bank_spec.formats.items():
            matrix = Matrix.empty(format, shapes[module], device)
            fused = next((modules for modules in FUSED if module in modules), {module})
            format.pack(matrix, sources[module].rows, True, max(map(largest.__getitem__, fused)) if largest else None)
            tensors = dict(matrix.tensors)
            if isinstance(format, nf4.NF4):
                tensors |= _state(format, matrix.shape, float(tensors.pop(nf4.OFFSET)), sources[module].dtype)
            yield module, tensors
    except ValueError as error:
        raise cannot_quantize(bank_spec.unit.prefix + module, sources[module], error) from error


def _state(format: nf4.NF4, shape: tuple[int, int], offset: float, dtype: torch.dtype) -> dict[str, Tensor]:
    state = dict(quant_type=format.kind, blocksize=format.block, dtype=str(dtype).removeprefix("torch."), shape=shape)
    state |= dict(nested_blocksize=nf4.NEST, nested_dtype="float32", nested_offset=offset)  # type: ignore[dict-item]
    text = torch.tensor(list(json.dumps(state).ljust(STATE_BYTES).encode()), dtype=torch.uint8)
    return {"weight.quant_map": torch.tensor(nf4.LEVELS[format.kind]), STATE: text}


def _pieces(tensor: StoredTensor) -> Iterator[Tensor]:
    for start in range(0, tensor.nbytes, PIECE_BYTES):
        piece = torch.empty(min(PIECE_BYTES, tensor.nbytes - start), dtype=torch.uint8)
        tensor.file.read([(tensor.offset + start, piece)])
        yield piece


def _config(format: str, spec: ModelSpec) -> dict[str, Any]:
    others = [bank_spec.unit for bank_spec in (spec.vision.bank_specs if spec.vision else [])]
    skipped = ["lm_head", *(unit.prefix + module for unit in others for module in unit.matrices)]
    if format == "nf4":
        settings = dict(quant_type="nf4", use_double_quant=True, compute_dtype="bfloat16", quant_storage="uint8")
        config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "llm_int8_skip_modules": skipped}
        return config | {f"bnb_4bit_{name}": value for name, value in settings.items()}
    weights = dict(num_bits=4, type="float", symmetric=True, group_size=16, strategy="tensor_group", dynamic=False)
    return {
        "quant_method": "compressed-tensors",
        "format": "nvfp4-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            "group_0": {"targets": ["Linear"], "weights": weights | {"scale_dtype": "torch.float8_e4m3fn"}}
        },
        "ignore": skipped,
    }


@contextmanager
def _whole_folder(destination: Path, source: Path, nbytes: int, overwrite: bool) -> Iterator[Path]:
    """A hidden folder beside the destination, which takes its place when all is written."""
    destination = destination.resolve()
    if destination == source.resolve():
        raise InputError("The destination is the source. Choose another name.")
    hidden = f".{destination.name}.{secrets.token_hex(4)}"
    partial_folder, replaced = (destination.with_name(f"{hidden}.{kind}") for kind in ("partial", "replaced"))
    try:
        partial_folder.mkdir(parents=True)
        if nbytes > (free := shutil.disk_usage(partial_folder).free):
            raise GlimmerError(
                f"{destination} needs {format_bytes(nbytes)}, and its disk has {format_bytes(free)} free."
            )
        yield partial_folder
        for path in partial_folder.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        check_destination(destination, overwrite)  # again, since minutes have passed
        if destination.exists():
            destination.rename(replaced)
        partial_folder.rename(destination)
    except OSError as error:
        raise GlimmerError(f"Cannot write {destination}: {error.strerror or error}.") from error
    finally:
        if replaced.exists() and not destination.exists():
            replaced.rename(destination)
        for leftover in (partial_folder, replaced):
            shutil.rmtree(leftover, ignore_errors=True)
