"""Keeps the books of a run: measures each phase, holds the budget, explains failures and writes the profile."""

import errno
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from glimmer_local.errors import DoesNotFitError, GlimmerError, GlimmerWarning
from glimmer_local.files import cache_folder
from glimmer_local.planning.planner import MemoryPlan
from glimmer_local.units import format_bytes
from offload.atomic import written_whole
from offload.disk import ReadError
from offload.ledger import Ledger
from offload.meter import Meter

# torch has a type for its CUDA allocator's failures, but only words for the driver's, cuBLAS's and the CPU's.
OUT_OF_MEMORY = re.compile(r"out of memory|ALLOC_FAILED|DefaultCPUAllocator|bad_alloc|Cannot allocate memory")
PAGE_FILE_TOO_SMALL = 1455  # Windows' error


class Profiler:
    def __init__(self, meter: Meter, path: Path | None) -> None:
        self.ledger, self._path = Ledger(meter, sampling=path is not None), path
        self.plan: MemoryPlan | None = None
        self.runtime_bytes = 0  # as measured after warm-up
        self.pinned_bytes = 0
        self._loaded = self._warned = False
        self._outcome = "ok"

    def enter(self, phase: str) -> None:
        self.ledger.meter.trim()
        self.ledger.enter(phase)
        if self.plan:
            self.ledger.meter.hold(self.plan.budget_bytes)

    @contextmanager
    def running(self, phase: str) -> Iterator[None]:
        """Around the load, and around each request. However it ends, the profile is brought up to date."""
        failure = None
        try:
            self._outcome = "interrupted"
            self.enter(phase)
            yield
            self._outcome, self._loaded = "ok", True
        except Exception as error:
            self._outcome, failure = "failed", self._explained(error)
            if failure is None:
                raise
            cause = error
        finally:
            with suppress(RuntimeError):  # a GPU that has failed also fails to say what it holds
                self.ledger.settle()
            path = self._path or (cache_folder() / "last-failure.json" if failure else None)
            saved = path and self._save(path)
        if failure:
            raise type(failure)(f"{failure}{f' A memory profile is in {path}.' if saved else ''}") from cause
        if self.plan and self.ledger.peak_bytes > self.plan.budget_bytes and not self._warned:
            self._warned, over = True, format_bytes(self.ledger.peak_bytes - self.plan.budget_bytes)
            message = f"The process went {over} over its budget. --memory-profile shows when."
            warnings.warn(message, GlimmerWarning, stacklevel=2)

    def to_json(self) -> dict[str, Any]:
        ledger, keys = self.ledger, ("name", "seconds", "resident_bytes", "transient_bytes", "streamed_bytes")
        allocated, host = 0, {}
        if self.plan and self._loaded:
            allocated = sum(nbytes for part, nbytes in self.plan.resident_bytes.items() if part != "runtime")
            unpinned = self.plan.host_bytes["pinned"] - self.pinned_bytes
            host = self.plan.host_bytes | {"pinned": self.pinned_bytes}
            host["pageable"] += unpinned
        measured = {
            "peak_bytes": ledger.peak_bytes,
            "source": ledger.meter.source,
            "runtime_bytes": self.runtime_bytes,
            "allocated_bytes": allocated,
            "unaccounted_bytes": max(0, ledger.resident_bytes - self.runtime_bytes - allocated),
            "host_bytes": host,
            "phases": [{key: getattr(phase, key) for key in keys} for phase in ledger.phases.values()],
        }
        return {
            "version": 1,
            "outcome": self._outcome,
            "plan": self.plan.to_json() if self.plan else {},
            "measured": measured,
            "timeline": [list(point) for point in ledger.timeline],
            "spans": [list(span) for span in ledger.spans],
        }

    def _explained(self, error: Exception) -> GlimmerError | None:
        if isinstance(error, ReadError):
            return GlimmerError(f"{error} Keep the model's files in place and unchanged while it is loaded.")
        if not _is_out_of_memory(error):
            return None
        used = f" with {format_bytes(self.ledger.meter.used_bytes())} in use"
        budget = f" of a budget of {format_bytes(self.plan.budget_bytes)}" if self.plan else ""
        return DoesNotFitError(
            f"Memory ran out{used}{budget}. If another program has taken it, close that or lower --vram-budget."
        )

    def _save(self, path: Path) -> bool:
        """A profile that cannot be written must not cost the user the reply, nor hide another error."""
        try:
            if path != self._path:
                path.parent.mkdir(parents=True, exist_ok=True)
            with written_whole(path) as file:
                file.write(json.dumps(self.to_json()).encode())
        except OSError as error:
            warnings.warn(f"Cannot write the memory profile {path}: {error.strerror}.", GlimmerWarning, stacklevel=2)
            return False
        return True


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM or getattr(error, "winerror", None) == PAGE_FILE_TOO_SMALL
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and bool(OUT_OF_MEMORY.search(str(error)))
    )
