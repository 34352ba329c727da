"""Holds a run to its budget: measures each phase, makes room for requests, explains failures and saves a profile."""

import errno
import re
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from glimmer_local.errors import DoesNotFitError, GlimmerError, GlimmerWarning
from glimmer_local.events import Reply
from glimmer_local.files import cache_folder
from glimmer_local.media.picture import Picture
from glimmer_local.planning.memory_plan import MemoryPlan
from glimmer_local.profile_file import Figures, ProfileFile, write_profile
from glimmer_local.units import MIB, format_bytes
from offload import heap
from offload.disk import ReadError
from offload.ledger import Ledger
from offload.meter import Meter
from offload.streamer import Staging

PHASE_KEYS = ("name", "seconds", "resident_bytes", "transient_bytes", "streamed_bytes")
CUSHION_BYTES = 16 * MIB  # for an image decoder's own code and tables
DECODING_REMEDY = "Raise --vram-budget, or give it as a smaller, plain JPEG"
# torch has a type for its CUDA allocator's failures, but only words for the driver's, cuBLAS's and the CPU's.
OUT_OF_MEMORY = re.compile(r"out of memory|ALLOC_FAILED|DefaultCPUAllocator|bad_alloc|Cannot allocate memory")
PAGE_FILE_TOO_SMALL = 1455  # Windows' error number


class MemoryGuard:
    def __init__(self, meter: Meter, profile_path: Path | None) -> None:
        self.plan: MemoryPlan | None = None
        self.runtime_bytes = 0  # as measured after warm-up
        self.pinned_bytes = 0
        self._meter = meter
        self._ledger = Ledger(meter, sampling=profile_path is not None)
        self._profile = ProfileFile(profile_path)
        self._staging: Staging | None = None
        self._loaded = False
        self._requests: deque[dict[str, Any]] = deque(maxlen=100)
        self._warned_of_excess = False
        self._earlier_exception = sys.exception()  # A model may be loaded and closed inside an `except` block.

    @property
    def peak_bytes(self) -> int:
        """The most that the process has used on the device, even before the load."""
        return max(self._meter.earlier_peak_bytes, self._ledger.peak_bytes)

    @property
    def resident_bytes(self) -> int:
        return self._ledger.resident_bytes

    def used_bytes(self) -> int:
        return self._meter.used_bytes()

    def trim(self) -> None:
        """Give freed memory back to the system."""
        self._meter.trim()

    def enforce(self, plan: MemoryPlan) -> None:
        """On a GPU, this caps the allocator at the budget less what now lies outside it."""
        is_new = plan is not self.plan
        self.plan = plan
        self._meter.hold(plan.budget_bytes)
        if is_new:  # so that a run that is killed as it loads leaves its plan behind
            self._save_profile()

    @contextmanager
    def watching(self, staging: Staging) -> Iterator[None]:
        """Count what is streamed through these slots, and borrow their pages if need be.

        The guard outlives a closed model, and must not then keep its weights alive.
        """
        self._staging = staging
        self._ledger.streamed_bytes = staging.streamed
        try:
            yield
        finally:
            self._staging = None

    def enter(self, phase: str) -> None:
        self.trim()
        self._ledger.enter(phase)
        if self.plan:
            self.enforce(self.plan)

    @contextmanager
    def running(self, phase: str) -> Iterator[None]:
        """It goes around the load and around each request. However they end, the profile is brought up to date."""
        failure = None
        try:
            self._profile.error = None
            self.enter(phase)
            yield
            self._loaded = True
        except Exception as error:
            failure = self._explain(error)
            self._profile.error = str(failure or error)
            if failure is None:
                raise
            cause = error
        finally:
            with suppress(RuntimeError):  # a GPU that has failed also fails to say what it holds
                self._ledger.settle()
            saved_at = self._save_profile()
        if failure:
            if not self._profile.path:
                saved_at = self._save_last_failure()
            pointer = f" A memory profile is in {saved_at}." if saved_at else ""
            raise type(failure)(f"{failure}{pointer}") from cause
        self._warn_if_over_budget()

    def note_reply(self, reply: Reply) -> None:
        """It is called inside `running`, as a request finishes."""
        self._requests.append(asdict(reply.usage))

    def end_run(self, _type: object, cause: BaseException | None, _traceback: object) -> None:
        """Gives the profile its outcome, as the load fails or the model is closed. It has `__exit__`'s signature.

        `close` passes no exception on, but one that is unwinding a `with` or a `finally` can be seen from here.
        """
        if cause is None and sys.exception() is not self._earlier_exception:
            cause = sys.exception()
        self._earlier_exception = None
        if self._profile.path:
            with suppress(RuntimeError):  # as in `running`
                self._ledger.sample()  # for any peak since the last request
        self._profile.end(cause, self._figures() if self._profile.path else None)

    # No plan can know the size of a request's own input, such as a photograph being decoded or a text being tokenized.
    # Beside a GPU that is host memory, which is outside the budget. On a CPU it must fit in what the budget has left.

    def require(self, nbytes: int, work: str, remedy: str) -> None:
        if not self._make_room(nbytes):
            raise DoesNotFitError(
                f"{work} takes {format_bytes(nbytes)}, which is {format_bytes(self._shortfall(nbytes))} more than "
                f"the budget has left. {remedy}."
            )

    def has_room_while_decoding(self, nbytes: int) -> bool:
        """Whether this much can be kept until the reply ends. The slots are in use, and so have no pages to lend."""
        if not self.plan or not self._budget_covers_host:
            return True
        return self.used_bytes() + nbytes + self.plan.transient_bytes["decode"] <= self.plan.budget_bytes

    def fit(self, picture: Picture, cost: Callable[[Picture], int]) -> Picture:
        """Make room to decode a picture: at its full size, or if that cannot be, at a smaller one."""
        sizes = [picture, *picture.shrunk()]
        chosen = next((size for size in sizes if self._make_room(cost(size))), sizes[-1])
        self.require(cost(chosen), f"Decoding {picture.name}", DECODING_REMEDY)
        if chosen is not picture:
            _warn(f"{picture.name} is decoded at 1/{chosen.shrink} of its width and height, to fit the budget.")
        return chosen

    def to_json(self) -> dict[str, Any]:
        return self._profile.to_json(self._figures())

    def _figures(self) -> Figures:
        ledger = self._ledger
        allocated_bytes = 0
        host_bytes = {}
        if self.plan and self._loaded:
            allocated_bytes = sum(nbytes for part, nbytes in self.plan.resident_bytes.items() if part != "runtime")
            host_bytes = self.plan.host_bytes | {"pinned": self.pinned_bytes}
            host_bytes["pageable"] += self.plan.host_bytes["pinned"] - self.pinned_bytes  # what would not pin
        measured = {
            "peak_bytes": self.peak_bytes,
            "peak_before_load_bytes": self._meter.earlier_peak_bytes,
            "source": self._meter.source,
            "runtime_bytes": self.runtime_bytes,
            "allocated_bytes": allocated_bytes,
            "unaccounted_bytes": max(0, ledger.resident_bytes - self.runtime_bytes - allocated_bytes),
            "host_bytes": host_bytes,
            "phases": [{key: getattr(phase, key) for key in PHASE_KEYS} for phase in ledger.phases.values()],
        }
        timeline = [list(point) for point in ledger.timeline]
        if self.peak_bytes > ledger.peak_bytes:  # The first point stands for all that came before the load.
            timeline[:1] = [[0.0, self.peak_bytes]]
        return {
            "plan": self.plan.to_json() if self.plan else {},
            "measured": measured,
            "timeline": timeline,
            "spans": [list(span) for span in ledger.spans],
        }

    def _make_room(self, nbytes: int) -> bool:
        """Whether this much can be taken now. If need be the slots give up their pages, until their next use."""
        if self._shortfall(nbytes) > 0:
            self.trim()
        if self._shortfall(nbytes) > 0 and self._staging:
            self._staging.drain()
            heap.discard(self._staging.buffer)
        return self._shortfall(nbytes) <= 0

    def _shortfall(self, nbytes: int) -> int:
        if not self.plan or not self._budget_covers_host:
            return 0
        return self.used_bytes() + nbytes + CUSHION_BYTES - self.plan.budget_bytes

    @property
    def _budget_covers_host(self) -> bool:
        return self._meter.source == "rss"

    def _warn_if_over_budget(self) -> None:
        if not self.plan or self._warned_of_excess:
            return
        # What a program used and freed before it loaded a model is reported, but is no reason for a warning.
        excess = self._ledger.peak_bytes - self.plan.budget_bytes
        if excess > 0:
            self._warned_of_excess = True
            _warn(f"The process went {format_bytes(excess)} over its budget. --memory-profile shows when.")

    def _explain(self, error: Exception) -> GlimmerError | None:
        """None if the error has nothing to do with memory or with reading weights."""
        if isinstance(error, ReadError):
            return GlimmerError(f"{error} Keep the model's files in place and unchanged while it is loaded.")
        if not _is_out_of_memory(error):
            return None
        used = f" with {format_bytes(self.used_bytes())} in use"
        budget = f" of a budget of {format_bytes(self.plan.budget_bytes)}" if self.plan else ""
        return DoesNotFitError(
            f"Memory ran out{used}{budget}. If another program has taken it, close that or lower --vram-budget."
        )

    def _save_profile(self) -> Path | None:
        """Returns the path of the profile that was asked for, if it was written."""
        if self._profile.path and self._profile.save(self._figures()):
            return self._profile.path
        return None

    def _save_last_failure(self) -> Path | None:
        """Nothing rewrites this profile, so its outcome is that of the load or the request that failed."""
        path = cache_folder() / "last-failure.json"
        with suppress(OSError):  # Writing the file then fails too, and says why.
            path.parent.mkdir(parents=True, exist_ok=True)
        return path if write_profile(path, self.to_json() | {"outcome": "failed"}) else None


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM or getattr(error, "winerror", None) == PAGE_FILE_TOO_SMALL
    if isinstance(error, RuntimeError):
        return bool(OUT_OF_MEMORY.search(str(error)))
    return isinstance(error, MemoryError)


def _warn(message: str) -> None:
    warnings.warn(message, GlimmerWarning, stacklevel=3)
