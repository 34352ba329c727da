"""Compiles and checks the kernels of a model's products while memory is empty. They need only formats and shapes."""

import torch

from glimmer_local.engine.blueprint import Blueprint
from glimmer_local.engine.target import Target
from quantized.kernels.select import Kernels


def warm_kernels(blueprint: Blueprint, target: Target) -> Kernels:
    kernels = Kernels(target.where, target.dtype, target.exact)
    for recipe in blueprint.recipes:
        recipe.weights(torch.empty(recipe.layout.nbytes, dtype=torch.uint8, device="meta"), kernels)
    sample = torch.ones(32, 32, dtype=target.dtype, device=target.where)
    sample @ sample  # the BLAS takes its workspace at its first call
    return kernels
