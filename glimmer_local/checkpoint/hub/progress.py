"""The hub library reports a download's progress only by driving a tqdm bar, so it is given one that draws nothing."""

from collections.abc import Callable
from typing import Any

from tqdm import tqdm


def reporting_bar(report: Callable[[int], None]) -> Any:
    """A tqdm class whose bars call `report` with the bytes of their file that are done.

    For a file in Xet storage, newer releases count both the bytes received and the bytes written, which lag. Unless
    a bar has the two `transfer` methods, they make a second bar for the bytes received, and both would report.
    """

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *_: Any, initial: int = 0, total: int | None = None, **__: Any) -> None:
            super().__init__(initial=initial, total=total, disable=True)
            self._written = initial
            self._received = initial

        def update(self, n: float | None = 1) -> None:
            self._written += int(n or 0)
            self._report()

        def update_transfer(self, n: float | None = 1) -> None:
            self._received += int(n or 0)
            self._report()

        def set_transfer_postfix_str(self, *_: Any, **__: Any) -> None:
            pass

        def _report(self) -> None:
            done = max(self._written, self._received)
            if self.total:
                done = min(done, self.total)  # The bytes received include the protocol's overhead.
            report(done)

    return Bar
