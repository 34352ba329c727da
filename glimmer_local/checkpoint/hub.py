"""Checkpoints from the Hugging Face hub, through its usual cache."""

import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from tqdm import tqdm

from glimmer_local.checkpoint.files import SINGLE, SMALL_FILES, shard_names
from glimmer_local.checkpoint.locate import ALIASES
from glimmer_local.errors import CheckpointError, GlimmerError
from glimmer_local.events import Progress
from glimmer_local.settings import Settings
from glimmer_local.units import format_bytes

LARGE_DOWNLOAD_BYTES = 2 * 10**9


def fetch(repository: str, on_progress: Callable[[Progress], None], confirm: Callable[[str, int], bool]) -> Path:
    """The model's folder in the cache. Once that is complete, the network is not used."""
    if folder := cached(repository):
        return folder
    folder = fetch_small_files(repository)
    sizes = {
        name: remote_file(repository, folder / name)[0] for name in shard_names(folder) if not (folder / name).exists()
    }
    total, free = sum(sizes.values()), shutil.disk_usage(folder).free
    if total > free:
        raise CheckpointError(
            f"{repository} needs {format_bytes(total)}, but the disk that holds {hub.constants.HF_HUB_CACHE} "
            f"has {format_bytes(free)} free. Make room, or set HF_HOME to another disk."
        )
    if total >= LARGE_DOWNLOAD_BYTES and not confirm(repository, total):
        raise CheckpointError(f"{repository} was not downloaded.{_try_smol(repository)}")
    done = 0
    for name, size in sizes.items():
        bar = _reporting_bar(lambda count, before=done: on_progress(Progress("download", before + count, total)))  # type: ignore[misc]
        with _explained(repository):
            hub.hf_hub_download(repository, name, revision=folder.name, tqdm_class=bar)
        done += size
    return folder


def cached(repository: str) -> Path | None:
    """The cached snapshot, if it has all that a model needs. Another program may have fetched only a part."""
    with _explained(repository):
        config = hub.try_to_load_from_cache(repository, "config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config).parent

    def has(*names: str) -> bool:
        return any((folder / name).exists() for name in names)

    complete = (
        all(has(name) for name in (*shard_names(folder), "tokenizer.json", "tokenizer_config.json"))
        and (
            has("chat_template.jinja", "chat_template.json")
            or _has_key(folder / "tokenizer_config.json", "chat_template")
        )
        and (has("processor_config.json", "preprocessor_config.json") or not _has_key(Path(config), "vision_config"))
    )
    return folder if complete else None


def fetch_small_files(repository: str, names: Collection[str] = SMALL_FILES) -> Path:
    """All but the weights. They come first, so that weights in the cache imply the rest."""
    with _explained(repository):
        listed = {file.rfilename for file in hub.model_info(repository).siblings or ()}
        if "config.json" not in listed or not listed & {SINGLE, f"{SINGLE}.index.json"}:
            raise CheckpointError(f"{repository} holds no safetensors checkpoint with a config.json.")
        silent = _reporting_bar(lambda _: None)
        folder = Path(hub.hf_hub_download(repository, "config.json", tqdm_class=silent)).parent
        for name in listed.intersection(names):
            hub.hf_hub_download(repository, name, revision=folder.name, tqdm_class=silent)
    return folder


def remote_file(repository: str, path: Path) -> tuple[int, Callable[[int], bytes]]:
    """The size of a snapshot's file that has not been fetched, and a function that reads its next bytes."""
    url, position = hub.hf_hub_url(repository, path.name, revision=path.parent.name), 0

    def read(count: int) -> bytes:
        nonlocal position
        headers = build_hf_headers() | {"Range": f"bytes={position}-{position + count - 1}"}
        with (
            _explained(repository),
            hub.get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=30) as response,
        ):
            hf_raise_for_status(response)
            skip, data = 0 if response.status_code == 206 else position, bytearray()  # a mirror may ignore the range
            for piece in response.iter_bytes():
                data += piece
                if len(data) >= skip + count:
                    break
        position += count
        return bytes(data[skip : skip + count])

    with _explained(repository):
        return hub.get_hf_file_metadata(url).size or 0, read


def _has_key(path: Path, key: str) -> bool:
    return Settings.read(path).get(key) is not None


def _reporting_bar(report: Callable[[int], None]) -> Any:
    """The hub reports progress only by driving a tqdm bar. This one draws nothing."""

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *_: Any, initial: int = 0, total: int | None = None, **__: Any) -> None:
            super().__init__(initial=initial, total=total, disable=True)

        def update(self, n: float | None = 1) -> None:
            self.n: int = self.n + int(n or 0)
            report(self.n)

    return Bar


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except GlimmerError:
        raise
    except Exception as error:  # the hub lets its HTTP library's errors through, and has changed libraries twice
        if isinstance(error, errors.GatedRepoError):
            reason = "it is gated. Accept its terms on huggingface.co, then run `hf auth login`"
        elif isinstance(error, errors.RepositoryNotFoundError):
            reason = "there is no such folder, and no such model on the hub (a private one needs `hf auth login`)"
        elif hub.constants.HF_HUB_OFFLINE:
            reason = "it is not in the cache, and HF_HUB_OFFLINE is set"
        elif isinstance(error, errors.HfHubHTTPError):
            reason = f"the hub answered {error.response.status_code} {error.response.reason_phrase}"
        else:
            reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise CheckpointError(f"Cannot fetch {repository}: {reason}.{_try_smol(repository)}") from error


def _try_smol(repository: str) -> str:
    hint = " To check the install on a small model, use -m smol; for a copy on disk, -m FOLDER."
    return hint if repository == ALIASES["glimmer"] else ""
