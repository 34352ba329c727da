"""Waits out the hub's passing failures, and turns the others into errors that say what to do."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from time import sleep
from typing import TypeVar

from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from glimmer_local.errors import CheckpointError, GlimmerError, GlimmerWarning
from glimmer_local.options import ALIASES

Result = TypeVar("Result")

PASSING_STATUSES = (429, 502, 503, 504)
BACKOFF_SECONDS = (1, 2, 4, 8)  # before each retry, unless the hub says how long to wait
MAX_WAIT_SECONDS = 600  # The hub counts requests in windows of 5 minutes.
MAX_REASON_CHARACTERS = 300


def with_retries(repository: str, request: Callable[[], Result]) -> Result:
    """Makes a request, and repeats it while the hub is busy. The library retries only some, and says nothing."""
    with explain_errors(repository):
        for backoff in BACKOFF_SECONDS:
            try:
                return request()
            except HfHubHTTPError as error:
                told = _seconds_to_wait(error)
                seconds = backoff if told is None else told
                if error.response.status_code not in PASSING_STATUSES or seconds > MAX_WAIT_SECONDS:
                    raise
                warnings.warn(f"The hub {_answer(error)}. Trying again in {seconds} s.", GlimmerWarning, stacklevel=2)
                sleep(seconds)
        return request()


@contextmanager
def explain_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except GlimmerError:
        raise
    except Exception as error:  # The hub lets its HTTP library's errors through, and that library varies by release.
        raise CheckpointError(f"Cannot fetch {repository}: {_reason(error)}.{small_model_hint(repository)}") from error


def small_model_hint(repository: str) -> str:
    """A sentence to append for someone who could not get the 30B. It is empty for any other repository."""
    releases = [ALIASES[alias].partition(":")[0] for alias in ("glimmer", "glimmer-gguf")]
    if repository not in releases:
        return ""
    return " To check the install on a small model, use -m smol; for a copy on disk, -m FOLDER."


def _reason(error: Exception) -> str:
    if isinstance(error, GatedRepoError):
        return f"it is gated{_server_reason(error)}. Accept its terms on huggingface.co, then run `hf auth login`"
    if isinstance(error, HfHubHTTPError) and _refuses_token(error):
        return f"the hub refused your token{_server_reason(error)}. Correct or unset HF_TOKEN, or run `hf auth login`"
    if isinstance(error, RepositoryNotFoundError):
        return "there is no such folder, and no such model on the hub (a private one needs `hf auth login`)"
    if constants.HF_HUB_OFFLINE:
        return "it is not in the cache, and HF_HUB_OFFLINE is set"
    if isinstance(error, HfHubHTTPError):
        seconds = _seconds_to_wait(error)
        advice = f". Try again in {seconds:,} s" if seconds else ""
        return f"the hub {_answer(error)}{advice}"
    message = str(error).strip() or type(error).__name__
    return message.splitlines()[0].rstrip(".")


def _refuses_token(error: HfHubHTTPError) -> bool:
    """Without a token, 401 is also the answer for a repository that does not exist."""
    response = error.response
    return response.status_code == HTTPStatus.UNAUTHORIZED and "authorization" in response.request.headers


def _answer(error: HfHubHTTPError) -> str:
    return f"answered {error.response.status_code} {error.response.reason_phrase}{_server_reason(error)}"


def _server_reason(error: HfHubHTTPError) -> str:
    """The server's own words in brackets, if it gave any."""
    reason = " ".join((error.server_message or "").split())[:MAX_REASON_CHARACTERS]
    return f" ({reason.rstrip('.')})" if reason else ""


def _seconds_to_wait(error: HfHubHTTPError) -> int | None:
    """What the response asks for, if anything. Other answers than 429 carry a rate limit that has not been reached."""
    headers = error.response.headers
    if headers.get("Retry-After", "").isdecimal():
        return int(headers["Retry-After"])
    limit = parse_ratelimit_headers(headers)
    if limit and error.response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
        return limit.reset_in_seconds
    return None
