"""The threads that move bytes: one that runs jobs in order, and a few that share its reading."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from math import ceil
from typing import Any, TypeVar

from torch import Tensor

from offload.bank import Bank

T = TypeVar("T")
READERS = 4  # One thread cannot keep an SSD's queue full, nor copy at the speed of memory.
LEAST_SHARE_BYTES = 4 << 20  # A smaller read is not worth dividing among threads.


class Readers:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(READERS, thread_name_prefix="glimmer-read")

    def read(self, bank: Bank, start: int, into: Tensor) -> None:
        """Do as `bank.read` does, with each thread reading a share."""
        share_bytes = max(LEAST_SHARE_BYTES, ceil(len(into) / READERS))
        reads = []
        for offset in range(0, len(into), share_bytes):
            reads.append(self._threads.submit(bank.read, start + offset, into[offset : offset + share_bytes]))
        wait(reads)  # All must end first, so that none is still writing when another's failure is reported.
        for read in reads:
            read.result()

    def close(self) -> None:
        self._threads.shutdown()


class Worker:
    """Runs jobs in order on one thread. A job's error is raised by the next mark."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="glimmer-copy")
        self._unreported: list[Future[object]] = []
        self._last: Future[Any] | None = None

    def submit(self, job: Callable[[], object], quick: bool = False) -> None:
        """Run a job after all earlier ones. A quick one is run here and now if they have finished."""
        self._unreported.append(self._start(job, quick))

    def mark(self, make: Callable[[], T]) -> Future[T]:
        """A future of `make()`, called once the jobs since the last mark have run, or of their first error."""
        jobs = self._unreported
        self._unreported = []

        def report() -> T:
            for job in jobs:
                job.result()
            return make()

        return self._start(report, quick=True)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _start(self, job: Callable[[], T], quick: bool) -> Future[T]:
        is_busy = self._last is not None and not self._last.done()
        if is_busy or not quick:
            future = self._thread.submit(job)
            self._last = future
            return future
        future = Future()
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
        return future
