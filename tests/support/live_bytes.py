"""Runs the plain blocks on fake tensors, which have sizes and no contents, and counts the storages that are alive."""

import itertools
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from glimmer_local.checkpoint.locate import open_checkpoint
from glimmer_local.engine import placement
from glimmer_local.engine.prefix_cache import PrefixCache
from glimmer_local.engine.runner import Runner
from glimmer_local.model.attention import Attention, fused_run
from glimmer_local.model.decoder import Decoder
from glimmer_local.model.drafter import Drafter
from glimmer_local.model.towers.vit import Block
from glimmer_local.options import LoadOptions
from glimmer_local.planning.budget import Budgets
from glimmer_local.planning.footprint import checkpoint_count
from glimmer_local.planning.model_spec import read_model_spec
from glimmer_local.planning.planner import Planner
from glimmer_local.planning.target import Target
from glimmer_local.prompt.builder import PlacedImage, Prompt
from quantized.kernels import select
from quantized.kernels.cpu import kvarn
from tests.support.gpu.meta_gpu import first_tiles


class LiveBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.phase, self.peaks, self._seen = 0, "load", {}, set()

    def enter(self, phase):
        self.phase = phase

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self._seen:
                self._seen.add(id(storage))
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peaks[self.phase] = max(self.peaks.get(self.phase, 0), self.live)
        return result

    def _free(self, key, nbytes):
        self._seen.remove(key)
        self.live -= nbytes


class Nothing:
    """Stands in for whatever only moves or fills bytes: a device, a file's reader, a compiled kernel."""

    def __getattr__(self, _):
        return self

    __getitem__ = __getattr__

    def __call__(self, *_, **__):
        return None


class Features(dict):
    def put(self, key, features):
        self[key] = features.shape[1], features.dtype

    def rows(self, key, rows):
        return torch.empty(rows.stop - rows.start, self[key][0], dtype=self[key][1])


def trace(monkeypatch, folder, budget_bytes, layers, **options):
    """The plan, what loading left allocated, and each phase's peak for a largest image at the end of the context.

    Blocks repeat in fours, so time can be saved by running only the first `layers` of each stack.
    """
    _skip_blocks_after(monkeypatch, layers)
    options = LoadOptions(**options)
    target, checkpoint = Target.choose(options), open_checkpoint(folder, options)
    spec = read_model_spec(checkpoint, options)
    planner = Planner(checkpoint, spec, options, target, Budgets(budget_bytes, 0, False)).drafting("")
    plan, spec = planner.plan(), planner.spec
    kernels = _kernels_that_only_allocate(monkeypatch, target)
    monkeypatch.setattr("offload.disk.File.read", Nothing())
    monkeypatch.setattr(placement, "_disk_bank", lambda bank_spec, _: bank_spec.stored)
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda _: True)  # the checks for finite weights
    monkeypatch.setattr("quantized.formats.int8.row_tiles", first_tiles)
    monkeypatch.setattr("quantized.formats.nvfp4.row_tiles", first_tiles)
    device = Nothing()
    device.allocate, device.current = lambda nbytes: torch.empty(nbytes, dtype=torch.uint8), nullcontext

    schedule, tokens = plan.placement.schedule, spec.vision.processor.max_tokens
    side = int((tokens * spec.vision.processor.token_pixels) ** 0.5)
    picture = SimpleNamespace(digest=b"image", height=side, width=side)
    with FakeTensorMode(), LiveBytes() as count:
        # Beside a GPU, pixels are in host memory. An expanded scalar has their shape and takes no room.
        pixels = torch.empty(()).expand if target.is_cuda else torch.empty
        monkeypatch.setattr(spec.vision.processor, "pixels", lambda _: pixels(1, 3, side, side))
        placed = placement.place(spec, plan.placement, device, kernels, Nothing())
        layout, end = spec.cache_layout(target.cache_dtype), spec.context - 16
        cache = layout.allocate("cpu", Attention(fused_run, None if target.is_cuda else kvarn.attend))
        copies = [
            torch.empty_like(cache.rings) for _ in range(0 if target.is_cuda else checkpoint_count(layout, target))
        ]
        prefix = PrefixCache(cache, copies, Nothing())
        prefix.wrote([0] * (end - schedule.segment_rows))
        allocated, like = count.live, torch.empty(0, dtype=target.dtype)
        drafter = spec.drafter and Drafter(
            spec.drafter.config, placed.drafter, cache.drafter_rings, Attention(fused_run)
        )
        runner = Runner(spec, placed, cache.layers, prefix, schedule, like, Features(), Nothing(), count.enter, drafter)
        prompt = Prompt([0] * end, [PlacedImage(picture, list(range(end - min(tokens, schedule.segment_rows), end)))])
        count.enter("prefill")
        for _ in runner.prefill(prompt, []):
            pass
        count.enter("decode")
        if drafter:
            runner.draft_logits(0, end)
        runner.step([0] * (16 if drafter else 1), end)
    return plan, allocated, count.peaks


def _skip_blocks_after(monkeypatch, layers):
    text, vision, calls = Decoder.block, Block.__call__, itertools.count()
    monkeypatch.setattr(Decoder, "block", lambda self, w, n, *rest: n < layers and text(self, w, n, *rest))
    monkeypatch.setattr(Block, "__call__", lambda *arguments: next(calls) < layers and vision(*arguments))


def _kernels_that_only_allocate(monkeypatch, target):
    monkeypatch.setattr(select, "verified", lambda name, build, twin, samples: build())
    monkeypatch.setattr(select.Kernels, "_samples", lambda *_: [])
    compiled = {
        "cuda": ["gpu.packed.one_token", "gpu.packed.few_tokens", "gpu.packed.expand", "gpu.packed.stacked"],
        "cpu": [f"cpu.{module}.launch" for module in ("packed", "blocked", "rounding", "dense", "kvarn")],
    }
    for name in compiled[target.where.type]:
        monkeypatch.setattr(f"quantized.kernels.{name}", Nothing())
    return select.Kernels(torch.device("meta") if target.is_cuda else target.where, target.dtype, target.exact)
