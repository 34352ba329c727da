"""The object that `load` returns."""

import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from glimmer_local.engine.generate import Engine
from glimmer_local.engine.planning import MemoryPlan
from glimmer_local.errors import GlimmerError, InputError
from glimmer_local.events import Event, Finished, Progress, Reply
from glimmer_local.options import RequestOptions
from offload.device import Device

Messages = Sequence[Mapping[str, Any]]
Item = TypeVar("Item")


class Model:
    """A loaded model. It has one cache, so it runs one request at a time."""

    def __init__(self, engine: Engine, device: Device, plan: MemoryPlan, resources: ExitStack) -> None:
        self.plan, self.budget_bytes, self.context = plan, plan.budget_bytes, engine.context
        self._engine: Engine | None = engine
        self._device, self._profiler, self._resources = device, engine.profiler, resources
        self._lock = threading.RLock()
        self._running: Generator[object, None, None] | None = None

    def chat(self, messages: Messages, tools: Sequence[Any] | None = None, **options: Any) -> Reply:
        """The whole reply. Takes what `stream` takes; calls from several threads wait their turn."""
        with self._lock:
            return next(e.reply for e in self.stream(messages, tools, **options) if isinstance(e, Finished))

    def stream(
        self, messages: Messages, tools: Sequence[Any] | None = None, **options: Any
    ) -> Generator[Event, None, None]:
        """The reply as events, ending with `Finished`. Closing the iterator cancels, and so does a new request.

        Args:
            messages: In OpenAI's shape. An image may also be `{"type": "image", "image": path, bytes or PIL image}`,
                and a video is `{"type": "video", "video": path}`.
            tools: Must be empty: tool calls are not supported.
            **options: `max_tokens`, `temperature`, `seed` and the other fields of `RequestOptions`.

        Raises:
            InputError: A message, image or option cannot be used.
            DoesNotFitError: The prompt is longer than the context.
        """
        if tools:
            raise InputError("Tool calls are not supported.")
        request = RequestOptions.of(options)
        return self._start(lambda engine: engine.generate(engine.prepare(messages, request), request))

    def check(self, messages: Messages) -> None:
        """Raise InputError if this model cannot take these messages at all, as when it has no vision."""
        if self._engine is not None:
            self._engine.prompts.render(messages, RequestOptions(), lambda _: None)

    def logits(
        self, token_ids: list[int], on_progress: Callable[[Progress], None] = lambda _: None
    ) -> Iterator[Tensor]:
        """For each of these tokens in turn, the float32 logits of the next. No template is applied."""
        with closing(self._start(lambda engine: engine.every_logit(token_ids))) as items:
            for item in items:
                if isinstance(item, Progress):
                    on_progress(item)
                else:
                    yield item

    @property
    def peak_bytes(self) -> int:
        """The most that the process has used on the device since loading began, as measured."""
        return self._profiler.ledger.peak_bytes

    @property
    def resident_bytes(self) -> int:
        """What it used when the last request had ended."""
        return self._profiler.ledger.resident_bytes

    @property
    def drafter_is_parked(self) -> bool:
        """Whether drafting has stopped paying for now."""
        return self._engine is not None and self._engine.decoding.depth.parked

    def memory_profile(self) -> dict[str, Any]:
        """What `--memory-profile` writes."""
        return self._profiler.to_json()

    def close(self) -> None:
        with self._lock:
            if self._engine is not None:
                self._cancel()
                self._device.close()  # first, so that no copy is under way when the weights are dropped
                self._engine = None
                self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _cancel(self) -> None:
        if self._running:
            self._running.close()
        self._running = None

    def _start(self, begin: Callable[[Engine], Generator[Item, None, None]]) -> Generator[Item, None, None]:
        with self._lock:
            if self._engine is None:
                raise GlimmerError("This model has been closed. Load it again.")
            self._cancel()
            self._running = work = begin(self._engine)
            return self._drive(work)

    def _drive(self, work: Generator[Item, None, None]) -> Generator[Item, None, None]:
        """Holds the lock and torch's modes only while computing, so that they never leak into the caller's code."""
        try:
            while True:
                with self._lock, torch.inference_mode(), self._device.current():
                    if self._running is not work:
                        raise GlimmerError("This reply was cancelled by a newer request, or by closing the model.")
                    if (item := next(work, None)) is None:
                        return
                yield item
                if isinstance(item, Finished):
                    return
        finally:
            with self._lock:
                work.close()
