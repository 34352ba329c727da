"""A failed request in no dialect: an HTTP status and a message, which each dialect puts in its own shape."""

import logging

from glimmer_local.errors import ContextError, DoesNotFitError, GlimmerError, InputError


class ApiError(GlimmerError):
    def __init__(self, status: int, message: str, overflow: ContextError | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.overflow = overflow  # the token counts, if the prompt is longer than the context

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        """What the client is told of an error. One that is not the client's fault is also logged."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ContextError):
            # The traceback's frames would keep the whole body in memory.
            return cls(400, str(error), overflow=error.with_traceback(None))
        if isinstance(error, InputError | DoesNotFitError):
            return cls(400, str(error))
        logging.getLogger("glimmer").error("A request failed.", exc_info=error)
        if isinstance(error, GlimmerError):
            return cls(500, str(error))
        return cls(500, "The server failed. Its log has the cause.")
