"""The server's log on stderr: one line for each request or warning, and never any of a prompt's text."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from cli.render.reply import closing_line
from cli.render.terminal import printable
from glimmer_local.server import RequestRecord

if TYPE_CHECKING:
    from glimmer_local import Model

TIME_FORMAT = "%Y-%m-%d %H:%M:%S"


class ServerLog(logging.StreamHandler):  # type: ignore[type-arg]
    """A handler drops a line that it cannot write, so the server outlives its log's reader and a full disk."""

    def say(self, text: str) -> None:
        self.handle(logging.makeLogRecord({"msg": text}))

    def request(self, model: "Model", record: RequestRecord) -> None:
        parts = [f"{record.method} {record.path} {record.status} in {record.seconds:.2f} s"]
        if record.reply:
            parts.append(closing_line(record.reply, model))
        elif record.prompt_tokens:
            parts.append(f"{record.prompt_tokens:,} in")
        if record.left_out:
            parts.append(f"{record.left_out:,} unreadable left out of the history")
        if record.reason:
            parts.append(" ".join(record.reason.split()))
        self.say(" | ".join(parts))

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@contextmanager
def server_log() -> Iterator[ServerLog]:
    """Sends the libraries' logs and Python's warnings there too."""
    log = ServerLog()
    log.setFormatter(logging.Formatter("%(asctime)s %(message)s", TIME_FORMAT))
    logging.root.addHandler(log)
    logging.getLogger("glimmer").setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.say(f"Warning: {message}")
            yield log
    finally:
        logging.root.removeHandler(log)
