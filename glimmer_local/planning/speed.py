"""Decoding speed as calculated from a plan: each pass reads every weight once, while streamed blocks arrive."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from glimmer_local.model.drafting.drafter import DRAFT_DEPTHS
from glimmer_local.planning.bank_spec import BankSpec, bank_sizes
from glimmer_local.planning.model_spec import ModelSpec
from glimmer_local.planning.target import Target
from offload.plan import Plan

ACCEPTANCE = 0.78  # of each next drafted token: 4.5 tokens a pass, the low end of what BeeLlama reports for DFlash
EFFICIENCY = 0.7  # the share of a device's bandwidth that kernels reach
FLOPS_A_BYTE = {"cuda": 60, "cpu": 10}  # arithmetic against bandwidth: an RTX 3090, and our kernels on Zen 4
FLOPS_A_WEIGHT = 2  # a multiplication and an addition, for each row

# Typical bandwidths, in bytes a second.
RTX_3090_RATE = 936e9
PCIE_4_RATE = 25e9
DESKTOP_DDR5_RATE = 60e9
NVME_RATE = 3e9

SAMPLE_BYTES = 256 << 20  # This is larger than a processor's caches.
SAMPLE_VALUES = SAMPLE_BYTES // torch.float32.itemsize
MATMUL_SIDE = 4096
TIMINGS = 5
GPU_REPEATS = 8  # in one timing, or the wait for the result would be a good part of it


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
        disk = Bandwidth(NVME_RATE, "assumed")
        if target.is_cuda:
            return cls(Bandwidth(RTX_3090_RATE, "assumed"), Bandwidth(PCIE_4_RATE, "assumed"), disk)
        return cls(Bandwidth(DESKTOP_DDR5_RATE, "assumed"), disk, disk)

    @classmethod
    def here(cls, target: Target, device: float | None, link: float | None) -> "Bandwidths":
        """Each is as given in GB/s, or else measured, or else typical.

        A disk is never measured, since the page cache would flatter it.
        """
        typical = cls.typical(target)
        if target.is_cuda:
            link_bandwidth = _given(link) or _measure(_link_rate, target) or typical.link
            disk_bandwidth = typical.disk
        else:
            link_bandwidth = disk_bandwidth = _given(link) or typical.link
        device_bandwidth = _given(device) or _measure(_memory_rate, target) or typical.device
        return cls(device_bandwidth, link_bandwidth, disk_bandwidth)


def tokens_a_second(spec: ModelSpec, plan: Plan, target: Target, rates: Bandwidths) -> float:
    """The speed with a short context, and with the model's drafter, if it has one, at its best depth."""
    transfer_seconds = sum(_transfer_seconds(plan, block, rates) for block in plan.streamed)

    def rate_at(depth: int) -> float:
        seconds = _compute_seconds([*spec.blocks, spec.head], 1 + depth, target, rates)
        if plan.slots > 1:  # Transfers then overlap the arithmetic.
            seconds = max(seconds, transfer_seconds)
        else:
            seconds += transfer_seconds
        if spec.drafter:
            seconds += _compute_seconds([*spec.drafter.bank_specs, spec.head], spec.drafter.config.block, target, rates)
        # The nth draft is accepted only if all before it were, and a pass always gives one token of its own.
        expected_tokens = sum(ACCEPTANCE**n for n in range(1 + depth))
        return expected_tokens / seconds

    if spec.drafter:
        return max(rate_at(depth) for depth in DRAFT_DEPTHS if depth > 0)
    return rate_at(0)


def matmul_rate(target: Target) -> float:
    """Measure the operations a second of a plain product in the activations' dtype."""
    small = torch.ones(32, 32, dtype=target.dtype, device=target.where)
    small @ small  # This comes first so that the BLAS's lasting workspace is not cut from a larger segment.
    square = torch.randn(MATMUL_SIDE, MATMUL_SIDE, dtype=target.dtype, device=target.where)
    return _best_rate(FLOPS_A_WEIGHT * MATMUL_SIDE**3, lambda: square @ square, target.where)


def _compute_seconds(bank_specs: list[BankSpec], rows: int, target: Target, rates: Bandwidths) -> float:
    """A pass over some banks takes as long as the slower of reading them and multiplying by them."""
    weight_count = sum(prod(shape) for bank_spec in bank_specs for shape in bank_spec.unit.matrices.values())
    arithmetic_as_bytes = FLOPS_A_WEIGHT * rows * weight_count / FLOPS_A_BYTE[target.where.type]
    return max(sum(bank_sizes(bank_specs)), arithmetic_as_bytes) / (EFFICIENCY * rates.device.bytes_a_second)


def _transfer_seconds(plan: Plan, block: int, rates: Bandwidths) -> float:
    bandwidth = rates.link if ("decoder", block) in plan.on_host else rates.disk
    return plan.footprint.decoder_banks[block] / bandwidth.bytes_a_second


def _given(gb_a_second: float | None) -> Bandwidth | None:
    return Bandwidth(gb_a_second * 1e9, "given") if gb_a_second else None


def _measure(rate_of: Callable[[torch.device], float], target: Target) -> Bandwidth | None:
    if not target.present:
        return None
    try:
        return Bandwidth(rate_of(target.where), "measured")
    except RuntimeError:  # There is no memory for the sample.
        return None
    finally:
        torch.cuda.empty_cache()  # Otherwise whatever is allocated next would pin the sample's whole segment.


def _memory_rate(where: torch.device) -> float:
    sample = torch.ones(SAMPLE_VALUES, device=where)
    return _best_rate(SAMPLE_BYTES, sample.sum, where)


def _link_rate(where: torch.device) -> float:
    source = torch.ones(SAMPLE_VALUES, pin_memory=True)
    destination = torch.empty(SAMPLE_VALUES, device=where)
    return _best_rate(SAMPLE_BYTES, lambda: destination.copy_(source, non_blocking=True), where)


def _best_rate(amount: int, work: Callable[[], Tensor], where: torch.device) -> float:
    """The amount a second in the fastest of several timings, where one call of `work` does `amount`."""
    repeats = GPU_REPEATS if where.type == "cuda" else 1

    def time_once() -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            result = work()
        result.view(-1)[0].item()  # This waits for the device.
        return time.perf_counter() - started

    return repeats * amount / min(time_once() for _ in range(TIMINGS))
