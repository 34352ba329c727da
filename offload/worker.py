"""The threads that move bytes: one that runs jobs in order, and a few that share its reading."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from torch import Tensor

from offload.bank import Bank

T = TypeVar("T")
READERS = 4  # one thread cannot keep an SSD's queue full, nor copy at the speed of memory
LEAST_SHARE_BYTES = 4 << 20


class Readers:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(READERS, thread_name_prefix="glimmer-read")

    def read(self, bank: Bank, start: int, into: Tensor) -> None:
        share = max(LEAST_SHARE_BYTES, -(-len(into) // READERS))
        reads = [
            self._threads.submit(bank.read, start + at, into[at : at + share]) for at in range(0, len(into), share)
        ]
        wait(reads)  # for all, so that none is still writing when another's failure is reported
        for read in reads:
            read.result()

    def close(self) -> None:
        self._threads.shutdown()


class Worker:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="glimmer-copy")
        self._unreported: list[Future[object]] = []
        self._last: Future[object] | None = None

    def submit(self, job: Callable[[], object], quick: bool = False) -> None:
        """Run a job after all earlier ones. A quick one is run here and now if they have finished."""
        self._unreported.append(self._start(job, quick))

    def mark(self, make: Callable[[], T]) -> Future[T]:
        """`make()`, once the jobs submitted since the last mark have run, or else the first error among them."""
        jobs, self._unreported = self._unreported, []

        def report() -> T:
            for job in jobs:
                job.result()
            return make()

        return self._start(report, quick=True)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _start(self, job: Callable[[], T], quick: bool) -> Future[T]:
        if not quick or (self._last and not self._last.done()):
            future = self._thread.submit(job)
            self._last = future  # type: ignore[assignment]
            return future
        future = Future()
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
        return future
