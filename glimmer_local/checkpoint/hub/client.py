"""Checkpoints from the Hugging Face hub, through its usual cache."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from tqdm import tqdm

from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.checkpoint.files import INDEX, SINGLE, SMALL_FILES, shard_names
from glimmer_local.checkpoint.gguf import file_names
from glimmer_local.checkpoint.locate import ALIASES
from glimmer_local.errors import CheckpointError, GlimmerError
from glimmer_local.events import Progress
from glimmer_local.units import format_bytes

if TYPE_CHECKING:
    from offload.disk import File

LARGE_DOWNLOAD_BYTES = 2 * 10**9
TIMEOUT_SECONDS = 30  # unless it is given one, `model_info` waits for ever


@dataclass(frozen=True)
class RemoteFiles:
    """A repository's files, at the paths that they have or will have in the cache."""

    repository: str
    folder: Path
    paths: list[Path]

    @classmethod
    def of(cls, repository: str) -> "RemoteFiles":
        with _explained(repository):
            info = hub.model_info(repository, timeout=TIMEOUT_SECONDS)
        folder = _cache_folder(repository) / "snapshots" / str(info.sha)
        return cls(repository, folder, [folder / file.rfilename for file in info.siblings or ()])

    def beside(self, path: Path) -> list[Path]:
        return self.paths

    def name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def size(self, path: Path) -> int:
        with _explained(self.repository):
            return hub.get_hf_file_metadata(self._url(path)).size or 0

    @contextmanager
    def open(self, path: Path) -> Iterator[tuple["File", Callable[[int], bytes]]]:
        from offload.disk import File

        position = 0

        def read(count: int) -> bytes:
            nonlocal position
            headers = build_hf_headers() | {"Range": f"bytes={position}-{position + count - 1}"}
            with (
                _explained(self.repository),
                hub.get_session().stream(
                    "GET", self._url(path), headers=headers, follow_redirects=True, timeout=TIMEOUT_SECONDS
                ) as response,
            ):
                hf_raise_for_status(response)
                skip = 0 if response.status_code == 206 else position  # a mirror may ignore the range
                data = bytearray()
                for piece in response.iter_bytes():
                    data += piece
                    if len(data) >= skip + count:
                        break
            position += count
            return bytes(data[skip : skip + count])

        yield File(path, self.size(path), modified_ns=0), read

    def _url(self, path: Path) -> str:
        return hub.hf_hub_url(self.repository, self.name(path), revision=self.folder.name)


def fetch(repository: str, on_progress: Callable[[Progress], None], confirm: Callable[[str, int], bool]) -> Path:
    """A safetensors model's folder in the cache. Once that is complete, the network is not used."""
    if folder := cached(repository):
        return folder
    folder, files = remote(repository)
    download(files, [folder / name for name in shard_names(folder)], on_progress, confirm)
    return folder


def remote(repository: str, leave_out: str = "") -> tuple[Path, RemoteFiles]:
    """Fetches all but the weights. They come first, so that weights in the cache imply the rest."""
    files = RemoteFiles.of(repository)
    listed = set(map(files.name, files.paths))
    if "config.json" not in listed or not listed & {SINGLE, INDEX}:
        if any(map(file_names.is_gguf, files.paths)):
            file_names.choose(files.paths, "", repository)  # which asks for one of them
        raise CheckpointError(f"{repository} holds no safetensors checkpoint with a config.json, and no GGUF file.")
    with _explained(repository):
        for name in listed.intersection(SMALL_FILES) - {leave_out}:
            hub.hf_hub_download(repository, name, revision=files.folder.name, tqdm_class=_reporting_bar(lambda _: None))
    remember_snapshot(files)
    return files.folder, files


def download(
    files: RemoteFiles, paths: list[Path], on_progress: Callable[[Progress], None], confirm: Callable[[str, int], bool]
) -> None:
    repository, sizes = files.repository, {path: files.size(path) for path in paths if not path.exists()}
    total, free = sum(sizes.values()), shutil.disk_usage(next(up for up in files.folder.parents if up.exists())).free
    if total > free:
        raise CheckpointError(
            f"{repository} needs {format_bytes(total)}, but the disk that holds {hub.constants.HF_HUB_CACHE} "
            f"has {format_bytes(free)} free. Make room, or set HF_HOME to another disk."
        )
    if total >= LARGE_DOWNLOAD_BYTES and not confirm(repository, total):
        raise CheckpointError(f"{repository} was not downloaded.{_try_smol(repository)}")
    done = 0
    for path, size in sizes.items():
        bar = _reporting_bar(lambda count, before=done: on_progress(Progress("download", before + count, total)))  # type: ignore[misc]
        with _explained(repository):
            hub.hf_hub_download(repository, files.name(path), revision=files.folder.name, tqdm_class=bar)
        done += size


def remember_snapshot(files: RemoteFiles) -> None:
    """Files are fetched by commit, so that all are of one version. It is then for us to say which is main."""
    with _explained(files.repository):
        (refs := _cache_folder(files.repository) / "refs").mkdir(parents=True, exist_ok=True)
        (refs / "main").write_text(files.folder.name)


def cached_snapshot(repository: str) -> Path | None:
    folder = _cache_folder(repository)
    try:
        return folder / "snapshots" / (folder / "refs" / "main").read_text().strip()
    except OSError:
        return None


def cached_files(repository: str) -> list[list[Path]]:
    """Of each snapshot, main's first. Each file may have been fetched when the repository was at another commit."""
    main = cached_snapshot(repository)
    snapshots = sorted((_cache_folder(repository) / "snapshots").glob("*"), key=lambda folder: folder != main)
    return [[path for path in folder.rglob("*") if path.exists()] for folder in snapshots]


def cached(repository: str) -> Path | None:
    """The cached snapshot, if it has all that a model needs. Another program may have fetched only a part."""
    folder = cached_snapshot(repository)
    if folder is None or not (config := folder / "config.json").exists():
        return None

    def has(*names: str) -> bool:
        return any((folder / name).exists() for name in names)

    complete = (
        all(has(name) for name in (*shard_names(folder), "tokenizer.json", "tokenizer_config.json"))
        and (
            has("chat_template.jinja", "chat_template.json")
            or _has_key(folder / "tokenizer_config.json", "chat_template")
        )
        and (has("processor_config.json", "preprocessor_config.json") or not _has_key(config, "vision_config"))
    )
    return folder if complete else None


def _cache_folder(repository: str) -> Path:
    return Path(hub.constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"


def _has_key(path: Path, key: str) -> bool:
    return ConfigReader.read(path).get(key) is not None


def _reporting_bar(report: Callable[[int], None]) -> Any:
    """The hub reports progress only by driving a tqdm bar. This one draws nothing.

    For a file in Xet storage, newer releases count both the bytes received and those written, which lag. Unless a
    bar has the two methods for the former, they make a second one, and both would report.
    """

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *_: Any, initial: int = 0, total: int | None = None, **__: Any) -> None:
            super().__init__(initial=initial, total=total, disable=True)
            self._written = self._received = initial

        def update(self, n: float | None = 1) -> None:
            self._written += int(n or 0)
            self._report()

        def update_transfer(self, n: float | None = 1) -> None:
            self._received += int(n or 0)
            self._report()

        def set_transfer_postfix_str(self, *_: Any, **__: Any) -> None:
            pass

        def _report(self) -> None:
            done = max(self._written, self._received)
            report(min(done, self.total or done))  # what is received includes overhead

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
    return hint if repository in (ALIASES[alias].partition(":")[0] for alias in ("glimmer", "glimmer-gguf")) else ""
