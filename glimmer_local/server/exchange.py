"""One request over HTTP, from its first byte to its last. A client that leaves at any point gives up its place."""

import asyncio
import json
import tempfile
from collections.abc import Mapping
from typing import IO

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from glimmer_local.errors import InputError
from glimmer_local.events import Finished
from glimmer_local.server.dialects.protocol import Dialect, Json, Refusal, ReplyContext, Writer
from glimmer_local.server.queue import Job, RequestQueue
from glimmer_local.server.request import MAX_BODY_BYTES, Request

KEEP_ALIVE_S = 3.0
BODY_SILENCE_S = 60.0
IN_MEMORY_BYTES = 1 << 18  # of a body; the rest waits in a file
STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}


def as_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, since an error may quote a lone surrogate."""
    return Response(json.dumps(body), status, headers, "application/json")


def refusing(dialect: Dialect, refusal: Refusal) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(refusal.status)
    return as_response(dialect.error(refusal), refusal.status, headers)


class Exchange(Response):
    """As a response, so that it has the connection to itself."""

    def __init__(self, line: RequestQueue, dialect: Dialect, name: str, generates: bool = True) -> None:
        super().__init__()
        self._line, self._dialect, self._name, self._generates = line, dialect, name, generates

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = Job(tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES), self._read, self._generates)  # noqa: SIM115
        try:
            self._line.join(job, await _spooled(Headers(scope=scope), receive, job.body))
        except Refusal as refusal:
            job.body.close()
            await refusing(self._dialect, refusal)(scope, receive, send)
            return
        answering, leaving = asyncio.create_task(self._answer(job, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            response = answering.result() if answering.done() else None
        finally:
            self._line.leave(job)
            answering.cancel()
            leaving.cancel()
        if response:
            await response(scope, receive, send)

    def _read(self, body: object) -> Request:
        request = self._dialect.read(body)
        if self._generates and request.style.get("continues"):
            raise InputError("glimmer cannot continue an assistant's message. End with the user's.")
        return request

    async def _answer(self, job: Job, send: Send) -> Response | None:
        """None if it was streamed."""
        model = self._line.model
        try:
            request, prepared = await asyncio.wrap_future(job.prepared)
        except Refusal as refusal:
            if refusal.overflow and not self._generates:  # a client counts in order to learn just that
                return as_response({"input_tokens": refusal.overflow.tokens})
            return refusing(self._dialect, refusal)
        if not self._generates:
            return as_response({"input_tokens": prepared.prompt_tokens})
        name = request.model or self._name
        writer = self._dialect.writer(
            ReplyContext(job.key, name, request.style, prepared.prompt_tokens, model.context, model.token_bytes)
        )
        if request.stream:
            await self._stream(job, writer, send)
            return None
        while not isinstance(event := await job.events.get(), Refusal):
            list(writer.write(event))
            if isinstance(event, Finished):
                return as_response(writer.whole())
        return refusing(self._dialect, event)

    async def _stream(self, job: Job, writer: Writer, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": Headers(STREAM_HEADERS).raw})
        text, ended = writer.opening(), False
        while not ended:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            text = ""
            try:
                async with asyncio.timeout(KEEP_ALIVE_S):  # a tool call's tokens are events, but write nothing
                    while not text:
                        event = await job.events.get()
                        ended = isinstance(event, Finished | Refusal)
                        text = (
                            self._dialect.failure(event) if isinstance(event, Refusal) else "".join(writer.write(event))
                        )
            except TimeoutError:
                text = self._dialect.KEEP_ALIVE
        await send({"type": "http.response.body", "body": text.encode()})


async def _spooled(headers: Headers, receive: Receive, file: IO[bytes]) -> int:
    nbytes, more = 0, True
    too_large = Refusal(
        413, f"The body is over the limit of {MAX_BODY_BYTES // 10**6} MB. Send fewer or smaller images."
    )
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    while more:
        try:
            message = await asyncio.wait_for(receive(), BODY_SILENCE_S)
        except TimeoutError:
            raise Refusal(408, "The body stopped arriving.") from None
        if message["type"] == "http.disconnect":
            raise Refusal(400, "The body is incomplete.")
        if (nbytes := nbytes + file.write(message["body"])) > MAX_BODY_BYTES:
            raise too_large
        more = message.get("more_body", False)
    return nbytes
