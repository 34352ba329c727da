"""The queue in front of the model, which runs one request at a time.

Three threads use it. The event loop submits and removes jobs. The thread that calls `run` parses, tokenizes and answers
each in its turn. Meanwhile a checking thread looks at those that wait, so that a bad one is refused at once.

A waiting job holds nothing but its body, on disk. One body is parsed at a time, and its memory is reserved first.
"""

import asyncio
import logging
import secrets
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass, field, replace
from queue import Empty, SimpleQueue

from glimmer_local.engine.model import Model
from glimmer_local.engine.prepare import Prepared
from glimmer_local.errors import DoesNotFitError, InputError, MustWaitError
from glimmer_local.events import Event, Finished, Progress, Reply
from glimmer_local.server.body import Body
from glimmer_local.server.errors import ApiError, shutting_down
from glimmer_local.server.reasoning_cache import ReasoningCache
from glimmer_local.server.request import ReplyStyle, Request

LOG = logging.getLogger("glimmer")

ALWAYS_SPARE_BYTES = 8 << 20  # the plan's allowance for the runtime covers this much
MAX_COUNTING_JOBS = 64  # besides the queue's own places. An agent asks for the size of each of its tools at once.
MAX_IGNORED_FIELDS = 256  # that are logged
WAKE_INTERVAL_S = 1  # on Windows, a signal does not interrupt a wait


@dataclass(frozen=True)
class Accepted:
    """A job's first event, unless it is refused."""

    style: ReplyStyle
    prompt_tokens: int
    left_out: int  # how many parts of its history could not be read


@dataclass(eq=False)
class Job:
    """One request in the queue. It is made on the event loop, which then reads its `events`."""

    body: Body
    read_request: Callable[[object], Request]  # from the parsed body
    generates: bool  # false if its tokens are only to be counted
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    events: asyncio.Queue[Accepted | Event | ApiError] = field(default_factory=asyncio.Queue)
    reply_id: str = field(default_factory=lambda: secrets.token_hex(12))
    removed: threading.Event = field(default_factory=threading.Event)  # once its client is done with it
    is_accepted: bool = False
    is_settled: bool = False  # whether it has been refused or counted, and so needs no turn

    def send(self, event: Accepted | Event | ApiError) -> None:
        """Passes an event to the event loop, from any thread."""
        self.loop.call_soon_threadsafe(self.events.put_nowait, event)

    def accept(self, request: Request, prepared: Prepared) -> None:
        if not self.is_accepted:
            self.send(Accepted(request.style, prepared.prompt_tokens, len(prepared.left_out)))
        self.is_accepted = True
        self.is_settled = not self.generates

    def refuse(self, error: BaseException) -> None:
        self.is_settled = True
        self.send(ApiError.of(error))

    @property
    def is_over(self) -> bool:
        return self.is_settled or self.removed.is_set()


class RequestQueue:
    def __init__(
        self, model: Model, max_waiting: int, on_reply: Callable[[Reply], None], idle_unload_s: float | None
    ) -> None:
        self.max_waiting = max_waiting
        self.totals: Counter[str] = Counter()  # "finished", "cancelled", and the fields of `Usage` and `Draft`
        self._model = model
        self._on_reply = on_reply
        self._idle_unload_s = idle_unload_s
        self._idle_since = time.monotonic()
        self._jobs: set[Job] = set()  # those waiting or running. Only the event loop changes it.
        self._running: Job | None = None
        self._stopping = False
        # A SimpleQueue is safe to use in a signal handler, and None in it only wakes `run`. The references are weak,
        # since any number of jobs may come and go during one long reply.
        self._pending: SimpleQueue[weakref.ref[Job] | None] = SimpleQueue()
        self._checker = ThreadPoolExecutor(1, thread_name_prefix="glimmer-check")
        self._spare_memory = threading.Lock()  # It is held by whatever may take the memory that the plan leaves over.
        self._reasoning = ReasoningCache()
        self._ignored_fields: set[str] = set()

    @property
    def is_busy(self) -> bool:
        return self._running is not None

    @property
    def waiting(self) -> int:
        """How many jobs are waiting for a reply to begin."""
        return sum(job.generates for job in self._jobs - {self._running})

    def room_in_turn(self) -> float:
        """About how much memory a job may take once nothing else is running."""
        return max(self._model.spare_bytes, self._model.budget_bytes - self._model.resident_bytes)

    def submit(self, job: Job) -> None:
        """Raises `ApiError` if the queue cannot take the job."""
        self._check_capacity(job)
        if self._jobs or self._running:  # A cancelled job runs on until its next event.
            self._checker.submit(self._check_early, weakref.ref(job))
        self._jobs.add(job)
        self._pending.put(weakref.ref(job))

    def remove(self, job: Job) -> None:
        """Forgets a job whose client is done with it, and cancels whatever is left of its work."""
        job.removed.set()
        self._jobs.discard(job)

    def stop(self) -> None:
        self._stopping = True
        self._pending.put(None)

    def run(self) -> None:
        """Runs jobs until `stop`, and then fails those that are left."""
        while not self._stopping:
            self._run_next()
        self._checker.shutdown(cancel_futures=True)
        for job in self._jobs.copy():
            job.send(shutting_down())

    def _check_capacity(self, job: Job) -> None:
        if self._stopping:
            raise shutting_down()
        same_kind = sum(other.generates == job.generates for other in self._jobs)
        if not job.generates and same_kind >= MAX_COUNTING_JOBS:
            raise ApiError(429, f"{MAX_COUNTING_JOBS} requests are waiting to be counted. Try again.")
        if job.generates and same_kind > self.max_waiting:
            message = f"One request is running and {self.max_waiting} are waiting. Try again, or raise --queue."
            raise ApiError(429, message)

    def _check_early(self, reference: weakref.ref[Job]) -> None:
        """Accepts or refuses a waiting job, unless that takes more memory than a running request leaves."""
        with self._spare_memory:
            job = reference()
            if job is None or job.is_over or job.is_accepted:
                return
            room_bytes = self._room_beside_running() - job.body.parsing_bytes
            if room_bytes < 0:
                return
            try:
                self._prepare(job, alone=False, room_bytes=room_bytes)
            except MustWaitError:
                return
            except Exception as error:
                job.refuse(error)

    def _room_beside_running(self) -> float:
        model = self._model
        room_bytes = model.spare_bytes
        if model.plan.device == "cpu":  # A reply's log probabilities may have grown into what the plan left over.
            unused_bytes = model.budget_bytes - model.used_bytes
            room_bytes = min(room_bytes, unused_bytes - max(model.plan.transient_bytes.values()))
        return max(room_bytes, ALWAYS_SPARE_BYTES)

    def _prepare(self, job: Job, alone: bool, room_bytes: float = 0) -> tuple[Prepared, bool]:
        """Also returns whether the request wants only its prompt read. `alone` means that no other job is running."""
        request = job.read_request(job.body.parse())
        self._log_ignored(request.ignored_fields)
        options = request.options
        if (options.get("reasoning") or options.get("max_reasoning_tokens")) and not self._model.abilities["reasoning"]:
            raise InputError("This model does not reason. Leave out the effort or budget, or use Muse Glimmer.")
        only_prefills = options.get("max_tokens") == 0
        if only_prefills:
            options = options | {"max_tokens": 1}
        messages = self._reasoning.restore(request.messages, request.reasoning_turns)
        prepared = self._model.prepare(
            messages, request.tools, alone=alone, room_bytes=room_bytes, each_token=True, **options
        )
        job.accept(request, prepared)
        return prepared, only_prefills

    def _log_ignored(self, names: list[str]) -> None:
        for name in names:
            if name not in self._ignored_fields and len(self._ignored_fields) < MAX_IGNORED_FIELDS:
                self._ignored_fields.add(name)
                LOG.warning("Ignoring the unknown field %r, now and from here on.", name)

    def _run_next(self) -> None:
        try:
            reference = self._pending.get(timeout=WAKE_INTERVAL_S)
        except Empty:
            self._unload_if_idle()
            return
        job = reference() if reference else None
        if job is None:
            return
        try:
            self._run(job)
        except Exception as error:
            job.refuse(error)
        finally:
            if self._running:
                self._idle_since = time.monotonic()
            self._running = None
        # The reply is in memory until it has been sent, and the next job must not be counted on top of it.
        while not job.removed.wait(WAKE_INTERVAL_S) and not self._stopping:
            pass

    def _unload_if_idle(self) -> None:
        if self._idle_unload_s is None or not self._model.loaded:
            return
        if time.monotonic() - self._idle_since >= self._idle_unload_s:
            with self._spare_memory:
                self._model.unload()
            LOG.info("Unloaded the model, which was idle. The next request loads it again.")

    def _run(self, job: Job) -> None:
        with self._spare_memory:
            if job.is_over:
                return
            prepared, only_prefills = self._prepare_alone(job)
        if job.is_over:
            return
        self._running = job
        if not self._model.loaded:  # The job has been accepted, so its stream is kept alive meanwhile.
            del prepared  # It is made again, since less will fit beside the weights.
            self._reload()
            with self._spare_memory:
                if job.is_over:
                    return
                prepared, only_prefills = self._prepare_alone(job)
        self._generate(job, prepared, only_prefills)

    def _prepare_alone(self, job: Job) -> tuple[Prepared, bool]:
        self._model.reserve(job.body.parsing_bytes, "Reading the body", "Send less, or raise --vram-budget")
        return self._prepare(job, alone=True)

    def _reload(self) -> None:
        try:
            self._model.reload()
        except DoesNotFitError as error:
            message = "The model cannot be loaded again while its memory is taken. Free that, and try again."
            raise ApiError(503, message, cause=str(error)) from None

    def _generate(self, job: Job, prepared: Prepared, only_prefills: bool) -> None:
        with closing(self._model.run(prepared)) as events:
            for event in self._guarding_spare_memory(events):
                if isinstance(event, Finished):
                    finished = _without_reply(event) if only_prefills else event
                    self._record(job, finished.reply)
                    job.send(finished)
                elif job.removed.is_set() or self._stopping:
                    self.totals["cancelled"] += 1
                    return
                elif not only_prefills:
                    job.send(event)

    def _guarding_spare_memory(self, events: Iterator[Event]) -> Iterator[Event]:
        """An image is decoded right after its first event, and a large one takes all that the budget has left."""
        event = None
        while True:
            decodes_image = isinstance(event, Progress) and event.phase == "vision" and event.done == 0
            with self._spare_memory if decodes_image else nullcontext():
                event = next(events, None)
            if event is None:
                return
            yield event

    def _record(self, job: Job, reply: Reply) -> None:
        if reply.tool_calls:
            self._reasoning.add(job.reply_id, reply.reasoning)
        self.totals.update(finished=1, **asdict(reply.usage), **asdict(reply.draft))
        self._on_reply(reply)


def _without_reply(finished: Finished) -> Finished:
    """For `max_tokens: 0`, with which a client fills the prefix cache."""
    usage = replace(finished.reply.usage, completion_tokens=0)
    empty = replace(finished.reply, content="", reasoning="", token_ids=[], logprobs=[], tool_calls=[], usage=usage)
    return Finished(replace(empty, finish_reason="length"))
