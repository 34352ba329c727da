"""The listening socket, and the background thread on which uvicorn serves it."""

import asyncio
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from glimmer_local.errors import GlimmerError, InputError
from glimmer_local.server.connection import MAX_HEADER_BYTES, READ_BYTES, Connection

SHUTDOWN_GRACE_S = 5  # for the last events to reach their clients
IDLE_CONNECTION_S = 120
BACKLOG = 2048  # connections that the kernel holds until they are accepted
ACCEPTED_AT_ONCE = 32  # Each takes a file descriptor before the limit on connections can be applied.
STARTUP_POLL_S = 0.01


def bind_socket(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, proto=socket.IPPROTO_TCP)
    try:
        if sys.platform != "win32":  # there, this option would let two servers share the port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        reason = getattr(error, "strerror", error)
        raise InputError(f"Cannot listen on {host}, port {port}: {reason}. Change --port or --host.") from error
    return listener


@contextmanager
def serve_in_background(
    app: ASGIApp, listener: socket.socket, max_connections: int, on_shutdown: Callable[[], None]
) -> Iterator[str]:
    """Yields the server's URL once it answers. `on_shutdown` is called on the event loop as the block ends."""
    config = uvicorn.Config(
        app,
        http=partial(Connection, max_connections, bytearray(READ_BYTES)),  # type: ignore[arg-type]
        h11_max_incomplete_event_size=MAX_HEADER_BYTES,
        backlog=ACCEPTED_AT_ONCE,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_keep_alive=IDLE_CONNECTION_S,
        timeout_graceful_shutdown=SHUTDOWN_GRACE_S,
    )
    server = uvicorn.Server(config)
    # The loop is asyncio's own, since others read from sockets in their own ways.
    loop = asyncio.SelectorEventLoop()

    def serve() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(server.serve([listener]))

    thread = threading.Thread(target=serve, name="glimmer-http", daemon=True)
    host, port = listener.getsockname()[:2]
    thread.start()
    try:
        while not server.started:
            if not thread.is_alive():
                raise GlimmerError(f"Cannot listen on port {port}. Change --port.")
            time.sleep(STARTUP_POLL_S)
        listener.listen(BACKLOG)  # asyncio takes one number for both, and keeps the smaller for its own batches.
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        if thread.is_alive():
            loop.call_soon_threadsafe(on_shutdown)
        server.should_exit = True
        thread.join()
