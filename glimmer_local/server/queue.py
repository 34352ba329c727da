"""The queue in front of the model, which runs one request at a time.

Three threads use it. The event loop submits and cancels jobs. A preparing thread parses, checks and tokenizes each one.
The thread that calls `run` generates their replies in order.
"""

import asyncio
import json
import secrets
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from queue import Empty, SimpleQueue
from typing import IO

from glimmer_local.engine.generate import Prepared
from glimmer_local.engine.model import Model
from glimmer_local.errors import InputError
from glimmer_local.events import Event, Finished, Progress, Reply
from glimmer_local.prompt.tokenizer import encoding_bytes
from glimmer_local.server.errors import ApiError
from glimmer_local.server.reasoning_cache import ReasoningCache
from glimmer_local.server.request import Request

ALWAYS_SPARE_BYTES = 8 << 20  # the plan's allowance for the runtime covers this much
PARSED_COPIES = 4  # of a body at once: its bytes, their text, the values, and an image decoded from base64
MAX_COUNTING_JOBS = 64  # besides the queue's own places. An agent asks for the size of each of its tools at once.
WAKE_INTERVAL_S = 1  # on Windows, a signal does not interrupt a wait
SHUTTING_DOWN = "The server is shutting down."


@dataclass(eq=False)
class Job:
    """One request in the queue. It is made on the event loop, which then awaits `prepared` and reads `events`."""

    body: IO[bytes]
    read_request: Callable[[object], Request]  # from the parsed body
    generates: bool  # false if its tokens are only to be counted
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    prepared: Future[tuple[Request, Prepared]] = field(default_factory=Future)
    events: asyncio.Queue[Event | ApiError] = field(default_factory=asyncio.Queue)
    reply_id: str = field(default_factory=lambda: secrets.token_hex(12))
    cancelled: bool = False

    def send(self, event: Event | ApiError) -> None:
        """Passes an event to the event loop, from any thread."""
        self.loop.call_soon_threadsafe(self.events.put_nowait, event)


class RequestQueue:
    """A job is prepared as soon as it arrives, so that a bad one is refused before it waits or its stream begins.

    Only if that would take more memory than a CPU's budget has to spare is it prepared when its turn comes.
    """

    def __init__(self, model: Model, max_waiting: int, on_reply: Callable[[Reply], None]) -> None:
        self.max_waiting = max_waiting
        self.totals: Counter[str] = Counter()  # "finished", "cancelled", and the fields of `Usage` and `Draft`
        self._model = model
        self._on_reply = on_reply
        self._jobs: set[Job] = set()  # those waiting or running. Only the event loop changes it.
        self._running: Job | None = None
        self._stopping = False
        # A SimpleQueue is safe to use in a signal handler, and None in it only wakes `run`. The references are weak,
        # since any number of jobs may come and go during one long reply.
        self._pending: SimpleQueue[weakref.ref[Job] | None] = SimpleQueue()
        self._preparer = ThreadPoolExecutor(1, thread_name_prefix="glimmer-prepare")
        self._reasoning = ReasoningCache()

    @property
    def is_busy(self) -> bool:
        return self._running is not None

    @property
    def waiting(self) -> int:
        """How many jobs are waiting for a reply to begin."""
        return sum(job.generates for job in self._jobs - {self._running})

    def submit(self, job: Job, body_bytes: int) -> None:
        """Raises `ApiError` if the queue or the memory budget cannot take the job."""
        self._check_capacity(job, body_bytes)
        self._jobs.add(job)
        if encoding_bytes(body_bytes) <= max(self._model.spare_bytes, ALWAYS_SPARE_BYTES):
            self._preparer.submit(self._prepare_early, job)
        else:
            self._pending.put(weakref.ref(job))

    def remove(self, job: Job) -> None:
        """Forgets a job whose client is done with it, and cancels whatever is left of its work."""
        job.cancelled = True
        self._jobs.discard(job)
        if job.prepared.cancel():  # its body has not been read, and now will not be
            job.body.close()

    def stop(self) -> None:
        self._stopping = True
        self._pending.put(None)

    def run(self) -> None:
        """Runs jobs until `stop`, and then fails those that are left."""
        while not self._stopping:
            self._run_next()
        self._preparer.shutdown()
        for job in self._jobs.copy():
            with suppress(InvalidStateError):  # it has been prepared, or its client has just left
                job.prepared.set_exception(ApiError(503, SHUTTING_DOWN))
            job.send(ApiError(503, SHUTTING_DOWN))

    def _check_capacity(self, job: Job, body_bytes: int) -> None:
        if self._stopping:
            raise ApiError(503, SHUTTING_DOWN)
        same_kind = sum(other.generates == job.generates for other in self._jobs)
        if not job.generates and same_kind >= MAX_COUNTING_JOBS:
            raise ApiError(429, f"{MAX_COUNTING_JOBS} requests are waiting to be counted. Try again.")
        if job.generates and same_kind > self.max_waiting:
            message = f"One request is running and {self.max_waiting} are waiting. Try again, or raise --queue."
            raise ApiError(429, message)
        free_when_idle = self._model.budget_bytes - self._model.resident_bytes
        if PARSED_COPIES * body_bytes > max(self._model.spare_bytes, free_when_idle):
            raise ApiError(413, "The body is larger than the budget has room to read. Raise --vram-budget.")

    def _prepare_early(self, job: Job) -> None:
        if self._prepare(job, alone=False) and job.generates:
            self._pending.put(weakref.ref(job))

    def _prepare(self, job: Job, alone: bool) -> bool:
        """Resolves `job.prepared`, and returns whether that succeeded. `alone` means that no other job is running."""
        if not job.prepared.set_running_or_notify_cancel():
            return False
        try:
            with job.body:
                request = job.read_request(_parse_body(job.body))
            asks_for_reasoning = request.options["reasoning"] or request.options["max_reasoning_tokens"]
            if asks_for_reasoning and not self._model.abilities["reasoning"]:
                raise InputError("This model does not reason. Leave out the effort or budget, or use Muse Glimmer.")
            messages = [self._reasoning.restore(message) for message in request.messages]
            prepared = self._model.prepare(messages, request.tools, alone=alone, each_token=True, **request.options)
        except Exception as error:
            job.prepared.set_exception(ApiError.of(error))
            return False
        request = replace(request, messages=[], tools=None)  # so that a waiting job does not hold its body's text
        job.prepared.set_result((request, prepared))
        return True

    def _run_next(self) -> None:
        try:
            reference = self._pending.get(timeout=WAKE_INTERVAL_S)
        except Empty:
            return
        job = reference() if reference else None
        if job is None:
            return
        is_prepared = job.prepared.done() or self._prepare(job, alone=True)
        if not is_prepared or not job.generates or job.cancelled:
            return
        self._running = job
        try:
            self._generate(job)
        except Exception as error:
            job.send(ApiError.of(error))
        finally:
            self._running = None

    def _generate(self, job: Job) -> None:
        _, prepared = job.prepared.result()
        with closing(self._model.run(prepared)) as events:
            for event in events:
                if isinstance(event, Finished):
                    self._record(job, event.reply)
                elif job.cancelled or self._stopping:
                    self.totals["cancelled"] += 1
                    return
                if not isinstance(event, Progress):
                    job.send(event)

    def _record(self, job: Job, reply: Reply) -> None:
        if reply.tool_calls:
            self._reasoning.add(job.reply_id, reply.reasoning)
        self.totals.update(finished=1, **asdict(reply.usage), **asdict(reply.draft))
        self._on_reply(reply)


def _parse_body(body: IO[bytes]) -> object:
    body.seek(0)
    try:
        return json.load(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not valid JSON: {error}.") from error
