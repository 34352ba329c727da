"""The listening socket, and the background thread on which uvicorn serves it."""

import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from glimmer_local.errors import GlimmerError, InputError

SHUTDOWN_GRACE_S = 5  # for the last events to reach their clients
IDLE_CONNECTION_S = 120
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
def serve_in_background(app: FastAPI, listener: socket.socket) -> Iterator[str]:
    """Yields the server's URL once it answers."""
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_keep_alive=IDLE_CONNECTION_S,
        timeout_graceful_shutdown=SHUTDOWN_GRACE_S,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, kwargs={"sockets": [listener]}, name="glimmer-http", daemon=True)
    host, port = listener.getsockname()[:2]
    thread.start()
    try:
        while not server.started:
            if not thread.is_alive():
                raise GlimmerError(f"Cannot listen on port {port}. Change --port.")
            time.sleep(STARTUP_POLL_S)
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        server.should_exit = True
        thread.join()
