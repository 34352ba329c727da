"""Room for a request's own input, whose size no plan can know: a photograph being decoded, or a text being tokenized.

Beside a GPU that is host memory, and outside the budget. On a CPU it must fit in what the budget has left.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

from glimmer_local.errors import DoesNotFitError, GlimmerWarning
from glimmer_local.media.picture import Picture
from glimmer_local.units import MIB, format_bytes
from offload import heap
from offload.meter import Meter
from offload.streamer import Staging

CUSHION_BYTES = 16 * MIB  # a decoder's own code and tables


@dataclass(frozen=True)
class Room:
    meter: Meter
    budget_bytes: int | None  # None beside a GPU
    staging: Staging

    def make(self, nbytes: int) -> bool:
        """Whether this much can be taken now. If need be the slots give up their pages, until their next use."""
        if self._shortfall(nbytes) > 0:
            self.meter.trim()
        if self._shortfall(nbytes) > 0:
            self.staging.drain()
            heap.discard(self.staging.buffer)
        return self._shortfall(nbytes) <= 0

    def require(self, nbytes: int, work: str, remedy: str) -> None:
        if not self.make(nbytes):
            raise DoesNotFitError(
                f"{work} takes {format_bytes(nbytes)}, which is {format_bytes(self._shortfall(nbytes))} more than "
                f"the budget has left. {remedy}."
            )

    def fit(self, picture: Picture, cost: Callable[[Picture], int]) -> Picture:
        """Make room to decode a picture: at its full size, or if that cannot be, at a smaller one."""
        sizes = [picture, *picture.shrunk()]
        chosen = next((size for size in sizes if self.make(cost(size))), sizes[-1])
        self.require(cost(chosen), f"Decoding {picture.name}", "Scale it down, or save it as a plain JPEG")
        if chosen is not picture:
            message = f"{picture.name} is decoded at 1/{chosen.shrink} of its width and height, to fit the budget."
            warnings.warn(message, GlimmerWarning, stacklevel=2)
        return chosen

    def _shortfall(self, nbytes: int) -> int:
        if self.budget_bytes is None:
            return 0
        return self.meter.used_bytes() + nbytes + CUSHION_BYTES - self.budget_bytes
