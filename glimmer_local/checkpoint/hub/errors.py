"""Turns the hub library's failures into errors that say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError

from glimmer_local.errors import CheckpointError, GlimmerError
from glimmer_local.options import ALIASES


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
        return "it is gated. Accept its terms on huggingface.co, then run `hf auth login`"
    if isinstance(error, RepositoryNotFoundError):
        return "there is no such folder, and no such model on the hub (a private one needs `hf auth login`)"
    if constants.HF_HUB_OFFLINE:
        return "it is not in the cache, and HF_HUB_OFFLINE is set"
    if isinstance(error, HfHubHTTPError):
        return f"the hub answered {error.response.status_code} {error.response.reason_phrase}"
    message = str(error).strip() or type(error).__name__
    return message.splitlines()[0].rstrip(".")
