"""Tunes, compiles and checks a model's products while memory is empty. They need only formats and shapes."""

import os
from collections.abc import Sequence

import torch

from glimmer_local.files import cache_folder
from glimmer_local.planning.bank_spec import Recipe, matrices_of
from glimmer_local.planning.model_spec import Blueprint
from glimmer_local.planning.target import Target
from quantized.kernels.products import LaunchShape, Operands
from quantized.kernels.select import Kernels, workspace_bytes

STEP_TOKENS = (1, 16)  # a token, and a token with its drafts
PROMPT_TOKENS = (128, 64, 32, 256)  # in the order in which they are tuned
DRAFTER_TOKENS = (16,)


def open_kernels(target: Target) -> Kernels:
    return Kernels(target.where, target.dtype, target.exact, cache_folder() / "kernels")


def warm_kernels(blueprint: Blueprint, target: Target) -> Kernels:
    kernels = open_kernels(target)
    # What lasts is allocated first. Cut from the memory that tuning frees, it would pin a much larger segment.
    sample = torch.ones(32, 32, dtype=target.dtype, device=target.where)
    sample @ sample  # the BLAS takes its workspace at its first call
    kernels.reserve_scratch(matrices_of(blueprint.recipes))
    if os.environ.get("GLIMMER_TUNE") != "0":
        kernels.tune(tuned_shapes(blueprint, target.dtype), tuning_room_bytes(blueprint, target))
    for recipe in blueprint.recipes:
        recipe.weights(torch.empty(recipe.layout.nbytes, dtype=torch.uint8, device="meta"), kernels)
    return kernels


def tuned_shapes(blueprint: Blueprint, dtype: torch.dtype) -> list[list[LaunchShape]]:
    """The most important first. A drafter's are a stage of their own, so that they take no time from the model's."""

    def shapes(recipes: Sequence[Recipe], classes: Sequence[int]) -> list[LaunchShape]:
        stacks = dict.fromkeys(stack for recipe in recipes for stack in recipe.launch_stacks())
        return [
            LaunchShape(Operands(format, columns, dtype), rows, tokens)
            for tokens in classes
            for format, rows, columns in stacks
        ]

    model = [
        *shapes(blueprint.blocks, STEP_TOKENS),
        *shapes([blueprint.head], STEP_TOKENS),
        *shapes(blueprint.blocks, PROMPT_TOKENS),
    ]
    return [model, shapes(blueprint.drafter.recipes, DRAFTER_TOKENS)] if blueprint.drafter else [model]


def tuning_room_bytes(blueprint: Blueprint, target: Target) -> int:
    """What every plan has room for, whatever the budget."""
    bank_bytes = max(recipe.layout.nbytes for recipe in blueprint.blocks)
    workspace = workspace_bytes(target.where, target.dtype, matrices_of([*blueprint.blocks, blueprint.head]))
    return bank_bytes + blueprint.head.layout.nbytes + workspace
