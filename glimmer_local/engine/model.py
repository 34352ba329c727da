"""The object that `load` returns."""

import threading
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

import torch

from glimmer_local.engine.generate import Engine
from glimmer_local.engine.planning import MemoryPlan
from glimmer_local.errors import GlimmerError, InputError
from glimmer_local.events import Event, Finished, Reply
from glimmer_local.options import RequestOptions
from offload.device import Device

Messages = Sequence[Mapping[str, Any]]


class Model:
    """A loaded model. It has one cache, so it runs one request at a time."""

    def __init__(self, engine: Engine, device: Device, plan: MemoryPlan, resources: ExitStack) -> None:
        self.plan, self.budget_bytes, self.context = plan, plan.budget_bytes, engine.context
        self._engine: Engine | None = engine
        self._device, self._profiler, self._resources = device, engine.profiler, resources
        self._lock = threading.RLock()
        self._running: Generator[Event, None, None] | None = None

    def chat(self, messages: Messages, tools: Sequence[Any] | None = None, **options: Any) -> Reply:
        """The whole reply. Takes what `stream` takes; calls from several threads wait their turn."""
        with self._lock:
            return next(e.reply for e in self.stream(messages, tools, **options) if isinstance(e, Finished))

    def stream(
        self, messages: Messages, tools: Sequence[Any] | None = None, **options: Any
    ) -> Generator[Event, None, None]:
        """The reply as events, ending with `Finished`. Closing the iterator cancels, and so does a new request.

        Args:
            messages: In OpenAI's shape. An image may also be `{"type": "image", "image": path, bytes or PIL image}`.
            tools: Must be empty: tool calls are not supported.
            **options: `max_tokens`, `temperature`, `seed` and the other fields of `RequestOptions`.

        Raises:
            InputError: A message, image or option cannot be used.
            DoesNotFitError: The prompt is longer than the context.
        """
        if tools:
            raise InputError("Tool calls are not supported.")
        request = RequestOptions.of(options)
        with self._lock:
            if self._engine is None:
                raise GlimmerError("This model has been closed. Load it again.")
            self._cancel()
            prompt = self._engine.prepare(messages, request)
            self._running = self._engine.generate(prompt, request)
            return self._drive(self._running)

    @property
    def peak_bytes(self) -> int:
        """The most that the process has used on the device since loading began, as measured."""
        return self._profiler.ledger.peak_bytes

    @property
    def resident_bytes(self) -> int:
        """What it used when the last request had ended."""
        return self._profiler.ledger.resident_bytes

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

    def _drive(self, events: Generator[Event, None, None]) -> Generator[Event, None, None]:
        """Holds the lock and torch's modes only while computing, so that they never leak into the caller's code."""
        try:
            while True:
                with self._lock, torch.inference_mode(), self._device.current():
                    if self._running is not events:
                        raise GlimmerError("This reply was cancelled by a newer request, or by closing the model.")
                    event = next(events)
                yield event
                if isinstance(event, Finished):
                    return
        finally:
            with self._lock:
                events.close()
