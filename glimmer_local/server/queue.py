"""The queue before the model. Requests come from the event loop, and run on the thread that calls `work`."""

import asyncio
import json
import queue
import secrets
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import IO

from glimmer_local.engine.generate import Prepared
from glimmer_local.engine.model import Model
from glimmer_local.errors import InputError
from glimmer_local.events import Event, Finished, Progress, Reply
from glimmer_local.prompt.tokenizer import encoding_bytes
from glimmer_local.server.dialects.protocol import Refusal
from glimmer_local.server.reasoning_cache import Thoughts
from glimmer_local.server.request import Request

ALWAYS_AFFORDED_BYTES = 8 << 20  # part of the plan's allowance for the runtime
PARSED_COPIES = 4  # of a body, at once: its bytes, their text, the values, and an image decoded from base64
COUNTING_PLACES = 64  # besides the queue's. An agent asks for the size of each of its tools at once.
STOPPING = "The server is shutting down."


@dataclass(eq=False)
class Job:
    body: IO[bytes]
    read: Callable[[object], Request]
    generates: bool  # or is only to be counted
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    prepared: Future[tuple[Request, Prepared]] = field(default_factory=Future)
    events: asyncio.Queue[Event | Refusal] = field(default_factory=asyncio.Queue)
    key: str = field(default_factory=lambda: secrets.token_hex(12))
    cancelled: bool = False

    def tell(self, event: Event | Refusal) -> None:
        self.loop.call_soon_threadsafe(self.events.put_nowait, event)


class RequestQueue:
    """A request is checked at once, on a thread of its own, so that it can be refused before it waits or streams.

    Only if that would take more memory than a CPU's budget has to spare is it checked when its turn comes.
    """

    def __init__(self, model: Model, places: int, on_reply: Callable[[Reply], None]) -> None:
        self.model, self.places, self._on_reply = model, places, on_reply
        self.jobs: set[Job] = set()  # waiting or running. Only the event loop changes it.
        self.running: Job | None = None
        self.totals: Counter[str] = Counter()
        self._desk = ThreadPoolExecutor(1, thread_name_prefix="glimmer-prepare")
        # Safe to use in a signal handler. Weak, since any number may join and leave during one long reply.
        self._turns: queue.SimpleQueue[Callable[[], Job | None]] = queue.SimpleQueue()
        self._thoughts, self.stopping = Thoughts(), False

    def join(self, job: Job, nbytes: int) -> None:
        if self.stopping:
            raise Refusal(503, STOPPING)
        alike = sum(other.generates == job.generates for other in self.jobs)
        if not job.generates and alike >= COUNTING_PLACES:
            raise Refusal(429, f"{COUNTING_PLACES} requests are waiting to be counted. Try again.")
        if job.generates and alike > self.places:
            raise Refusal(429, f"One request is running and {self.places} are waiting. Try again, or raise --queue.")
        model = self.model
        if PARSED_COPIES * nbytes > max(model.spare_bytes, model.budget_bytes - model.resident_bytes):
            raise Refusal(413, "The body is larger than the budget has room to read. Raise --vram-budget.")
        self.jobs.add(job)
        if encoding_bytes(nbytes) <= max(model.spare_bytes, ALWAYS_AFFORDED_BYTES):
            self._desk.submit(self._prepare, job, early=True)
        else:
            self._turns.put(weakref.ref(job))

    def leave(self, job: Job) -> None:
        job.cancelled = True
        self.jobs.discard(job)
        if job.prepared.cancel():  # it has not been read, and now will not be
            job.body.close()

    def stop(self) -> None:
        self.stopping = True
        self._turns.put(lambda: None)

    def work(self) -> None:
        """Until `stop`. Whoever is still in line then is told so."""
        while not self.stopping:
            try:
                self._turn(self._turns.get(timeout=1)())  # on Windows, a signal does not end a wait
            except queue.Empty:
                continue
        self._desk.shutdown()
        for job in self.jobs.copy():
            with suppress(InvalidStateError):  # it was prepared, or its client has just left
                job.prepared.set_exception(Refusal(503, STOPPING))
            job.tell(Refusal(503, STOPPING))

    def _prepare(self, job: Job, early: bool) -> bool:
        """Whether it has a reply to be generated."""
        if not job.prepared.set_running_or_notify_cancel():
            return False
        try:
            with job.body:
                request = job.read(_parsed(job.body))
            thinks = request.options["reasoning"] or request.options["max_reasoning_tokens"]
            if thinks and not self.model.abilities["reasoning"]:
                raise InputError("This model does not reason. Leave out the effort or budget, or use Muse Glimmer.")
            messages = list(map(self._thoughts.restored, request.messages))
            prepared = self.model.prepare(messages, request.tools, alone=not early, each_token=True, **request.options)
        except Exception as error:
            job.prepared.set_exception(Refusal.of(error))
            return False
        job.prepared.set_result((replace(request, messages=[], tools=None), prepared))  # the body's text can go
        if early and job.generates:
            self._turns.put(weakref.ref(job))
        return job.generates

    def _turn(self, job: Job | None) -> None:
        if job is None or not (job.prepared.done() or self._prepare(job, early=False)) or job.cancelled:
            return
        self.running = job
        try:
            with closing(self.model.run(job.prepared.result()[1])) as events:
                for event in events:
                    if isinstance(event, Finished):
                        self._finished(job, event.reply)
                    elif job.cancelled or self.stopping:
                        self.totals["cancelled"] += 1
                        break
                    if not isinstance(event, Progress):
                        job.tell(event)
        except Exception as error:
            job.tell(Refusal.of(error))
        finally:
            self.running = None

    def _finished(self, job: Job, reply: Reply) -> None:
        if reply.tool_calls:
            self._thoughts.keep(job.key, reply.reasoning)
        self.totals.update({"finished": 1} | asdict(reply.usage) | asdict(reply.draft))
        self._on_reply(reply)


def _parsed(body: IO[bytes]) -> object:
    body.seek(0)
    try:
        return json.load(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not valid JSON: {error}.") from error
