"""Decoding speed as calculated from a plan: each pass reads every weight once, while streamed blocks arrive."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from glimmer_local.model.drafter import DRAFT_DEPTHS
from glimmer_local.planning.bank_spec import BankSpec
from glimmer_local.planning.model_spec import ModelSpec
from glimmer_local.planning.target import Target
from offload.plan import Plan

ACCEPTANCE = 0.78  # of each next drafted token: 4.5 tokens a pass, the low end of what BeeLlama reports for DFlash
EFFICIENCY = 0.7  # the share of a device's bandwidth that kernels reach
FLOPS_A_BYTE = {"cuda": 60, "cpu": 10}  # arithmetic against bandwidth: an RTX 3090, and our kernels on Zen 4
SAMPLE_BYTES = 256 << 20


@dataclass(frozen=True)
class Bandwidth:
    bytes_a_second: float
    source: str  # given, measured or assumed


@dataclass(frozen=True)
class Bandwidths:
    device: Bandwidth
    link: Bandwidth  # what brings streamed blocks: PCIe, or on a CPU, the disk
    disk: Bandwidth

    @classmethod
    def typical(cls, target: Target) -> "Bandwidths":
        """An RTX 3090 on PCIe 4.0 or a desktop's DDR5, and an NVMe drive."""
        rates = (936e9, 25e9, 3e9) if target.is_cuda else (60e9, 3e9, 3e9)
        return cls(*(Bandwidth(rate, "assumed") for rate in rates))

    @classmethod
    def here(cls, target: Target, device: float | None, link: float | None) -> "Bandwidths":
        """In GB/s, where they are given. A disk is not measured, since the page cache would flatter it."""
        typical = cls.typical(target)

        def rate(given: float | None, measure: Callable[[torch.device], float] | None, usual: Bandwidth) -> Bandwidth:
            if given:
                return Bandwidth(given * 1e9, "given")
            try:
                return Bandwidth(measure(target.where), "measured") if measure and target.present else usual
            except RuntimeError:  # there is no room for the sample
                return usual
            finally:
                torch.cuda.empty_cache()  # or whatever is allocated next would pin the sample's whole segment

        linked = rate(link, _link_rate if target.is_cuda else None, typical.link)
        return cls(rate(device, _memory_rate, typical.device), linked, typical.disk if target.is_cuda else linked)


def tokens_a_second(spec: ModelSpec, plan: Plan, target: Target, rates: Bandwidths) -> float:
    """With a short context, and with the blueprint's drafter, if any, at its best depth."""

    def computing(bank_specs: list[BankSpec], rows: int) -> float:
        nbytes = sum(bank_spec.layout.nbytes for bank_spec in bank_specs)
        flops = 2 * rows * sum(prod(shape) for bank_spec in bank_specs for shape in bank_spec.unit.matrices.values())
        return max(nbytes, flops / FLOPS_A_BYTE[target.where.type]) / (EFFICIENCY * rates.device.bytes_a_second)

    arriving = sum(
        plan.footprint.decoder_banks[block]
        / (rates.link if ("decoder", block) in plan.on_host else rates.disk).bytes_a_second
        for block in plan.streamed
    )

    def rate(depth: int) -> float:
        seconds = computing([*spec.blocks, spec.head], 1 + depth)
        seconds = max(seconds, arriving) if plan.slots > 1 else seconds + arriving
        if depth and spec.drafter:
            seconds += computing([*spec.drafter.bank_specs, spec.head], spec.drafter.config.block)
        return sum(ACCEPTANCE**run for run in range(1 + depth)) / seconds

    return max(map(rate, DRAFT_DEPTHS[1:])) if spec.drafter else rate(0)


def matmul_rate(target: Target) -> float:
    """Operations a second in a plain product of the activations' dtype."""
    side, small = 4096, torch.ones(32, 32, dtype=target.dtype, device=target.where)
    small @ small  # so that the BLAS's lasting workspace is not cut from a larger segment
    square = torch.randn(side, side, dtype=target.dtype, device=target.where)
    return _best_rate(2 * side**3, lambda: square @ square, target.where)


def _memory_rate(where: torch.device) -> float:
    return _best_rate(SAMPLE_BYTES, torch.ones(SAMPLE_BYTES // 4, device=where).sum, where)


def _link_rate(where: torch.device) -> float:
    source, into = torch.ones(SAMPLE_BYTES // 4, pin_memory=True), torch.empty(SAMPLE_BYTES // 4, device=where)
    return _best_rate(SAMPLE_BYTES, lambda: into.copy_(source, non_blocking=True), where)


def _best_rate(amount: int, work: Callable[[], Tensor], where: torch.device) -> float:
    repeats = 8 if where.type == "cuda" else 1  # or the wait for a result would be a good part of the time

    def seconds() -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            result = work()
        result.view(-1)[0].item()
        return time.perf_counter() - started

    return repeats * amount / min(seconds() for _ in range(5))
