"""Runs fused decode steps: launch by launch, or on a GPU as graphs that are replayed between the streamer's waits."""

import random
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise

import torch
from torch import Tensor

from glimmer_local.engine.placement import PlacedWeights
from glimmer_local.model.cache import Cache
from glimmer_local.model.drafting.fused_drafter import FusedDrafter
from glimmer_local.model.step import Step
from offload.disk import ReadError
from quantized.kernels.fused import Launch, in_turn
from quantized.kernels.verify import KernelWarning, reason_of

Program = dict[int, Launch]  # what to run as each block's turn comes. The head's number is the one after the last.
Record = Callable[[Launch], Launch]  # makes a graph of some launches
Embed = Callable[[Sequence[int]], Tensor]  # gives tokens' inputs, on the host

REPLAY_TOLERANCE = 1e-3  # cuBLAS may choose another algorithm while it is captured


class StepRunner:
    def __init__(
        self,
        step: Step,
        placed: PlacedWeights,
        cache: Cache,
        pads: bool,
        before_step: Callable[[], object] = lambda: None,
    ) -> None:
        """With `pads`, any step of several tokens runs as the widest, which on tensor cores costs little more."""
        self._step = step
        self._placed = placed
        self._cache = cache
        self._pads = pads
        self._before_step = before_step
        self._programs: dict[int, Program] = {}  # by rows
        self.most_rows = len(step.logits)
        self.graph_count = 0

    def __call__(self, x: Tensor, start: int) -> Tensor:
        """The logits for inputs [tokens, width] on the host. They are overwritten by the next step."""
        rows = self.most_rows if self._pads and len(x) > 1 else len(x)
        if rows not in self._programs:
            self._programs[rows] = self._program(rows)
        self._before_step()
        return self._run(self._programs[rows], x, start)

    def taps(self, layers: Sequence[int], count: int) -> Tensor:
        return torch.cat([self._step.taps[layer][:count] for layer in layers], 1)

    def capture(self, record: Record, embed: Embed, context: int) -> bool:
        """Keep the graphs only if a replay gives what the launches do, for other tokens at another position.

        It writes within the cache's `context` positions, and returns whether the launches run at all.
        """
        inputs = _random_inputs(embed, self._step.logits.shape[1])
        counts = {rows: max(1, min(rows, context // 2)) for rows in (1, self.most_rows)}
        try:
            for rows, count in counts.items():  # which compiles and loads each kernel, as a capture may not
                self._programs[rows] = self._program(rows)
                self._run(self._programs[rows], inputs(count), 0)
        except ReadError:
            raise
        except Exception as failure:  # compilers and drivers raise all kinds
            _warn(f"The fused step failed its check ({reason_of(failure)}). Using plain PyTorch, which is slower.")
            return False
        if context < 2 or not all(w.capturable for w in (*self._placed.blocks.units, self._placed.head)):
            return True
        try:
            graphs = {rows: _record_each(program, record) for rows, program in self._programs.items()}
            for rows, count in counts.items():
                x = inputs(max(1, count - 1))
                replayed = self._run(graphs[rows], x, count).clone()
                _require_same(replayed, self._run(self._programs[rows], x, count))
        except Exception as failure:
            _warn(f"CUDA graphs failed their check ({reason_of(failure)}). Decoding without them, which is slower.")
        else:
            self._programs = graphs
            self.graph_count = sum(map(len, graphs.values()))
        return True

    def capture_drafter(self, eager: FusedDrafter, record: Record, embed: Embed, context: int) -> FusedDrafter | None:
        """Likewise, after `capture`, whose last step's taps it takes in. None if the launches do not run at all."""
        inputs = _random_inputs(embed, self._step.logits.shape[1])
        count = max(1, min(self.most_rows, context // 2))

        def turn(drafter: FusedDrafter, x: Tensor, start: int, observed: int) -> Tensor:
            drafter.observe_step(start, observed)
            drafter.draft(x, start + observed)
            return drafter.scores.clone()

        try:
            turn(eager, inputs(len(eager.scores)), 0, count)
        except ReadError:
            raise
        except Exception as failure:
            _warn(f"The fused drafter failed its check ({reason_of(failure)}). Using plain PyTorch, which is slower.")
            return None
        if not self.graph_count or not all(w.capturable for w in eager.drafter.units):
            return eager
        try:
            graphed = replace(eager, intake=record(eager.intake), drafting=record(eager.drafting))
            x = inputs(len(eager.scores))
            fewer = max(1, count - 1)
            _require_same(turn(graphed, x, count, fewer), turn(eager, x, count, fewer))
        except Exception as failure:
            _warn(f"The drafter's CUDA graphs failed their check ({reason_of(failure)}). Drafting without them.")
            return eager
        self.graph_count += 2
        return graphed

    def _program(self, rows: int) -> Program:
        """A streamed block has a wait before it and a release after it, so it runs alone. The others run together."""
        blocks = self._placed.blocks
        parts = [
            self._step.block(weights, layer, self._cache.layers[layer], rows)
            for layer, weights in enumerate(blocks.units)
        ]
        parts.append(self._step.head(self._placed.head, rows))
        cuts = {0, len(parts)}
        for streamed_block in blocks.streamer.buffers:
            cuts |= {streamed_block, streamed_block + 1}
        return {first: partial(in_turn, list(chain(*parts[first:stop]))) for first, stop in pairwise(sorted(cuts))}

    def _run(self, program: Program, x: Tensor, start: int) -> Tensor:
        self._step.inputs.send(start, len(x), x)
        self._cache.seal_ahead(start, start + len(x))
        for block in self._placed.blocks.streamer:
            if block in program:
                program[block]()
        if head := program.get(len(self._cache.layers)):
            head()
        return self._step.logits[: len(x)]


def _record_each(program: Program, record: Record) -> Program:
    return {first_block: record(launches) for first_block, launches in program.items()}


def _random_inputs(embed: Embed, vocabulary: int) -> Callable[[int], Tensor]:
    chance = random.Random(0)
    return lambda count: embed(chance.choices(range(vocabulary), k=count))


def _require_same(replayed: Tensor, direct: Tensor) -> None:
    if not replayed.allclose(direct, rtol=REPLAY_TOLERANCE, atol=REPLAY_TOLERANCE, equal_nan=True):
        raise ArithmeticError("a replay differs from the same step run directly")


def _warn(message: str) -> None:
    warnings.warn(message, KernelWarning, stacklevel=3)
