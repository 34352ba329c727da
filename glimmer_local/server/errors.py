"""A failed request in no dialect: an HTTP status and a message, which each dialect puts in its own shape."""

import logging

from glimmer_local.errors import CheckpointError, ContextError, DoesNotFitError, GlimmerError, InputError

CLIENT_LEFT = 499  # nginx's status, which only the log sees


class ApiError(GlimmerError):
    def __init__(self, status: int, message: str, overflow: ContextError | None = None, cause: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.overflow = overflow  # the token counts, if the prompt is longer than the context
        self.logged_reason = cause or message

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        """What the client is told of an error. It keeps no traceback, whose frames would hold the whole body.

        A failure of the server's own may name its files, so only the log has its words.
        """
        if isinstance(error, ApiError):
            return cls(error.status, str(error), error.overflow, error.logged_reason)
        if isinstance(error, ContextError):
            overflow = ContextError("", error.tokens, error.context, error.detail)
            return cls(400, str(error), overflow, cause=error.without_detail())
        if isinstance(error, DoesNotFitError) and error.__cause__:  # an allocation failed
            return cls(503, "The server ran out of memory. Its log has the details.", cause=str(error))
        if isinstance(error, DoesNotFitError):
            return cls(413, str(error))
        if isinstance(error, InputError) and not isinstance(error, CheckpointError):
            return cls(400, str(error))
        if not isinstance(error, GlimmerError | OSError):
            logging.getLogger("glimmer").error("A request met a bug.", exc_info=error)
        return cls(500, "The server failed. Its log has the cause.", cause=str(error) or type(error).__name__)

    def explained(self, standard_words: str) -> str:
        """For an overflow, the words that a dialect's clients look for, and then what else the user should know."""
        detail = self.overflow.detail if self.overflow else ""
        return f"{standard_words}. {detail}" if detail else standard_words


def shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.")
