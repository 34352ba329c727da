"""Puts each bank where the plan says, and hands out blocks without telling which were streamed."""

import hashlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from glimmer_local.errors import GlimmerError, GlimmerWarning
from glimmer_local.events import Progress
from glimmer_local.files import cache_folder
from glimmer_local.model.weights import Weights
from glimmer_local.planning.bank_spec import BankSpec
from glimmer_local.planning.model_spec import ModelSpec
from offload.bank import Bank, HostBank
from offload.device import Device
from offload.plan import SLOTS, Plan
from offload.spill import save_bank, saved_bank
from offload.streamer import Staging, Streamer
from quantized.kernels.select import Kernels

PACKING_VERSION = 1  # part of each cached bank's name: raise it when the same weights would pack to other bytes


@dataclass(frozen=True)
class Stack:
    """Units that run in order. Each iteration is one pass, and a unit is valid until the next is asked for."""

    units: Sequence[Weights]
    streamer: Streamer

    def __iter__(self) -> Iterator[Weights]:
        return (self.units[number] for number in self.streamer)


@dataclass(frozen=True)
class PlacedWeights:
    blocks: Stack
    head: Weights
    drafter: list[Weights]
    vision: Stack
    staging: Staging
    pinned_bytes: int


def place(
    spec: ModelSpec, plan: Plan, device: Device, kernels: Kernels, report: Callable[[Progress], None]
) -> PlacedWeights:
    sizes = plan.resident_bytes
    drafter_specs = spec.drafter.bank_specs if spec.drafter else []
    drafter_bytes = sum(bank_spec.layout.nbytes for bank_spec in drafter_specs)
    # One allocation for all, since CUDA's allocator would round each block up by as much as 2 MiB.
    arena = device.allocate(sizes["staging"] + sizes["head"] + sizes["decoder"] + drafter_bytes)
    staging = Staging(device, arena[: sizes["staging"]].zero_())  # touched now, so that the first image adds nothing
    vision_specs = spec.vision.bank_specs if spec.vision else []
    used, done = sizes["staging"], 0
    total = sum(bank_spec.layout.nbytes for bank_spec in spec.bank_specs)
    pinning, pinned_bytes = True, 0

    def advance(bank_spec: BankSpec) -> None:
        nonlocal done
        done += bank_spec.layout.nbytes
        report(Progress("load", done, total))

    def resident(bank_spec: BankSpec) -> Tensor:
        nonlocal used
        buffer = arena[used : used + bank_spec.layout.nbytes]
        used += len(buffer)
        bank_spec.fill(device, buffer)
        advance(bank_spec)
        return buffer

    def streamed(bank_spec: BankSpec, on_host: bool) -> Bank:
        nonlocal pinning, pinned_bytes
        bank: Bank
        if on_host:
            bank = _host_bank(bank_spec, staging)
            if pinning and not (pinning := device.pin(bank)):
                message = "The system refused to pin more memory. The remaining weights stream more slowly."
                warnings.warn(message, GlimmerWarning, stacklevel=2)
            pinned_bytes += pinning * bank.nbytes
        else:
            bank = _disk_bank(bank_spec, staging)
        advance(bank_spec)
        return bank

    def stack(name: str, bank_specs: Sequence[BankSpec], numbers: Sequence[int], slots: int) -> Stack:
        banks = {n: streamed(bank_specs[n], (name, n) in plan.on_host) for n in numbers}
        streamer = Streamer(staging, len(bank_specs), banks, slots, repeats=name == "decoder")
        buffers = [streamer.buffers[n] if n in streamer.buffers else resident(r) for n, r in enumerate(bank_specs)]
        return Stack([r.weights(buffer, kernels) for r, buffer in zip(bank_specs, buffers, strict=True)], streamer)

    report(Progress("load", 0, total))
    return PlacedWeights(
        blocks=stack("decoder", spec.blocks, plan.streamed, plan.slots),
        head=spec.head.weights(resident(spec.head), kernels),
        drafter=[bank_spec.weights(resident(bank_spec), kernels) for bank_spec in drafter_specs],
        vision=stack("vision", vision_specs, range(len(vision_specs)), SLOTS),
        staging=staging,
        pinned_bytes=pinned_bytes,
    )


def _built_in_slot(bank_spec: BankSpec, staging: Staging) -> Tensor:
    """Quantizing is done on the device, in the slots, which are idle while loading."""
    buffer = staging.buffer[: bank_spec.layout.nbytes]
    bank_spec.fill(staging.device, buffer)
    return buffer


def _host_bank(bank_spec: BankSpec, staging: Staging) -> HostBank:
    bank = HostBank(bank_spec.layout.nbytes)
    if bank_spec.to_pack:
        bank.bytes.copy_(_built_in_slot(bank_spec, staging))
    else:
        bank_spec.stored.read(0, bank.bytes)
    return bank


def _disk_bank(bank_spec: BankSpec, staging: Staging) -> Bank:
    if not bank_spec.to_pack:
        return bank_spec.stored
    identity = repr(
        (PACKING_VERSION, bank_spec.layout.fields, bank_spec.stored, bank_spec.to_pack)
    )  # has each file's mtime
    path = cache_folder() / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.bank"
    if bank := saved_bank(path, bank_spec.layout.nbytes):
        return bank
    buffer = _built_in_slot(bank_spec, staging)
    try:
        return save_bank(path, buffer)
    except OSError as error:
        remedy = "Set GLIMMER_CACHE to a folder with room."
        raise GlimmerError(f"Cannot save quantized weights in {path.parent}: {error.strerror}. {remedy}") from error
