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
from glimmer_local.planning.bank_spec import Recipe
from glimmer_local.planning.model_spec import Blueprint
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
class Placed:
    blocks: Stack
    head: Weights
    drafter: list[Weights]
    vision: Stack
    staging: Staging
    pinned_bytes: int


def place(
    blueprint: Blueprint, plan: Plan, device: Device, kernels: Kernels, report: Callable[[Progress], None]
) -> Placed:
    sizes = plan.resident_bytes
    drafter_recipes = blueprint.drafter.recipes if blueprint.drafter else []
    drafter_bytes = sum(recipe.layout.nbytes for recipe in drafter_recipes)
    # One allocation for all, since CUDA's allocator would round each block up by as much as 2 MiB.
    arena = device.allocate(sizes["staging"] + sizes["head"] + sizes["decoder"] + drafter_bytes)
    staging = Staging(device, arena[: sizes["staging"]].zero_())  # touched now, so that the first image adds nothing
    vision_recipes = blueprint.vision.recipes if blueprint.vision else []
    used, done = sizes["staging"], 0
    total = sum(recipe.layout.nbytes for recipe in blueprint.recipes)
    pinning, pinned_bytes = True, 0

    def advance(recipe: Recipe) -> None:
        nonlocal done
        done += recipe.layout.nbytes
        report(Progress("load", done, total))

    def resident(recipe: Recipe) -> Tensor:
        nonlocal used
        buffer = arena[used : used + recipe.layout.nbytes]
        used += len(buffer)
        recipe.fill(device, buffer)
        advance(recipe)
        return buffer

    def streamed(recipe: Recipe, on_host: bool) -> Bank:
        nonlocal pinning, pinned_bytes
        bank: Bank
        if on_host:
            bank = _host_bank(recipe, staging)
            if pinning and not (pinning := device.pin(bank)):
                message = "The system refused to pin more memory. The remaining weights stream more slowly."
                warnings.warn(message, GlimmerWarning, stacklevel=2)
            pinned_bytes += pinning * bank.nbytes
        else:
            bank = _disk_bank(recipe, staging)
        advance(recipe)
        return bank

    def stack(name: str, recipes: Sequence[Recipe], numbers: Sequence[int], slots: int) -> Stack:
        banks = {n: streamed(recipes[n], (name, n) in plan.on_host) for n in numbers}
        streamer = Streamer(staging, len(recipes), banks, slots, repeats=name == "decoder")
        buffers = [streamer.buffers[n] if n in streamer.buffers else resident(r) for n, r in enumerate(recipes)]
        return Stack([r.weights(buffer, kernels) for r, buffer in zip(recipes, buffers, strict=True)], streamer)

    report(Progress("load", 0, total))
    return Placed(
        blocks=stack("decoder", blueprint.blocks, plan.streamed, plan.slots),
        head=blueprint.head.weights(resident(blueprint.head), kernels),
        drafter=[recipe.weights(resident(recipe), kernels) for recipe in drafter_recipes],
        vision=stack("vision", vision_recipes, range(len(vision_recipes)), SLOTS),
        staging=staging,
        pinned_bytes=pinned_bytes,
    )


def _built_in_slot(recipe: Recipe, staging: Staging) -> Tensor:
    """Quantizing is done on the device, in the slots, which are idle while loading."""
    buffer = staging.buffer[: recipe.layout.nbytes]
    recipe.fill(staging.device, buffer)
    return buffer


def _host_bank(recipe: Recipe, staging: Staging) -> HostBank:
    bank = HostBank(recipe.layout.nbytes)
    if recipe.to_pack:
        bank.bytes.copy_(_built_in_slot(recipe, staging))
    else:
        recipe.stored.read(0, bank.bytes)
    return bank


def _disk_bank(recipe: Recipe, staging: Staging) -> Bank:
    if not recipe.to_pack:
        return recipe.stored
    identity = repr((PACKING_VERSION, recipe.layout.fields, recipe.stored, recipe.to_pack))  # has each file's mtime
    path = cache_folder() / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.bank"
    if bank := saved_bank(path, recipe.layout.nbytes):
        return bank
    buffer = _built_in_slot(recipe, staging)
    try:
        return save_bank(path, buffer)
    except OSError as error:
        remedy = "Set GLIMMER_CACHE to a folder with room."
        raise GlimmerError(f"Cannot save quantized weights in {path.parent}: {error.strerror}. {remedy}") from error
