"""Makes SIGTERM unwind the stack as Ctrl-C does, so that files are closed and a profile says how the run ended."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Shells report a signal as 128 plus its number.
INTERRUPTED_STATUS = 128 + signal.SIGINT
TERMINATED_STATUS = 128 + signal.SIGTERM


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """It raises SystemExit and not KeyboardInterrupt, which a conversation would take as a wish to stop one reply."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _raise_exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _raise_exit(_number: int, _frame: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # so that a second one ends the process at once
    raise SystemExit(TERMINATED_STATUS)
