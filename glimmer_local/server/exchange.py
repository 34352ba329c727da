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
from glimmer_local.server.dialects.protocol import Dialect, Json, ReplyContext, ServedModel, Writer
from glimmer_local.server.errors import ApiError
from glimmer_local.server.queue import Job, RequestQueue
from glimmer_local.server.request import Request

MAX_BODY_BYTES = 64 * 10**6
IN_MEMORY_BODY_BYTES = 1 << 18  # a larger body waits in a temporary file
BODY_SILENCE_S = 60.0
KEEP_ALIVE_S = 3.0
STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """The JSON is ASCII, because an error may quote a lone surrogate, which UTF-8 cannot encode."""
    return Response(json.dumps(body), status, headers, "application/json")


def error_response(dialect: Dialect, error: ApiError) -> Response:
    return json_response(dialect.error_body(error), error.status, ERROR_HEADERS.get(error.status))


class Exchange(Response):
    """A route returns this as its response, which gives it the raw connection: it reads the body, too."""

    def __init__(self, queue: RequestQueue, model: ServedModel, dialect: Dialect, generates: bool = True) -> None:
        super().__init__()
        self._queue = queue
        self._model = model
        self._dialect = dialect
        self._generates = generates

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = tempfile.SpooledTemporaryFile(IN_MEMORY_BODY_BYTES)  # noqa: SIM115 (the queue closes it)
        job = Job(body, self._read_request, self._generates)
        response: Response | None
        try:
            body_bytes = await _receive_body(Headers(scope=scope), receive, body)
            self._queue.submit(job, body_bytes)
        except ApiError as error:
            body.close()
            response = error_response(self._dialect, error)
        else:
            response = await self._answer_while_connected(job, receive, send)
        if response:
            await response(scope, receive, send)

    def _read_request(self, body: object) -> Request:
        request = self._dialect.read_request(body)
        if self._generates and request.continues_assistant:
            raise InputError("glimmer cannot continue an assistant's message. End with the user's.")
        return request

    async def _answer_while_connected(self, job: Job, receive: Receive, send: Send) -> Response | None:
        answer = asyncio.create_task(self._answer(job, send))
        disconnect = asyncio.ensure_future(receive())  # after the body, a disconnect is all that can be received
        try:
            await asyncio.wait([answer, disconnect], return_when=asyncio.FIRST_COMPLETED)
            return answer.result() if answer.done() else None
        finally:
            self._queue.remove(job)
            answer.cancel()
            disconnect.cancel()

    async def _answer(self, job: Job, send: Send) -> Response | None:
        """The response, or None if it has been streamed."""
        try:
            request, prepared = await asyncio.wrap_future(job.prepared)
        except ApiError as error:
            if error.overflow and not self._generates:  # a client counts in order to learn whether a prompt is too long
                return json_response({"input_tokens": error.overflow.tokens})
            return error_response(self._dialect, error)
        if not self._generates:
            return json_response({"input_tokens": prepared.prompt_tokens})

        context = ReplyContext(job.reply_id, request, prepared.prompt_tokens, self._model)
        writer = self._dialect.make_writer(context)
        if request.stream:
            await self._stream(job, writer, send)
            return None
        return await self._collect(job, writer)

    async def _collect(self, job: Job, writer: Writer) -> Response:
        while True:
            event = await job.events.get()
            if isinstance(event, ApiError):
                return error_response(self._dialect, event)
            writer.write(event)
            if isinstance(event, Finished):
                return json_response(writer.body())

    async def _stream(self, job: Job, writer: Writer, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": Headers(STREAM_HEADERS).raw})
        text = writer.start()
        is_last = False
        while not is_last:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            try:
                async with asyncio.timeout(KEEP_ALIVE_S):
                    text, is_last = await self._next_text(job, writer)
            except TimeoutError:
                text = self._dialect.KEEP_ALIVE
        await send({"type": "http.response.body", "body": text.encode()})

    async def _next_text(self, job: Job, writer: Writer) -> tuple[str, bool]:
        """The stream's next text, and whether it is the last. Some events write none, such as a tool call's tokens."""
        while True:
            event = await job.events.get()
            if isinstance(event, ApiError):
                return self._dialect.error_event(event), True
            if text := writer.write(event):
                return text, isinstance(event, Finished)


async def _receive_body(headers: Headers, receive: Receive, file: IO[bytes]) -> int:
    """Writes the body to `file`, and returns its size."""
    _check_body_size(int(headers.get("content-length", 0)))
    nbytes = 0
    while True:
        try:
            message = await asyncio.wait_for(receive(), BODY_SILENCE_S)
        except TimeoutError:
            raise ApiError(408, "The body stopped arriving.") from None
        if message["type"] == "http.disconnect":
            raise ApiError(400, "The body is incomplete.")
        nbytes += file.write(message["body"])
        _check_body_size(nbytes)
        if not message.get("more_body", False):
            return nbytes


def _check_body_size(nbytes: int) -> None:
    if nbytes > MAX_BODY_BYTES:
        limit_mb = MAX_BODY_BYTES // 10**6
        raise ApiError(413, f"The body is over the limit of {limit_mb} MB. Send fewer or smaller images.")
