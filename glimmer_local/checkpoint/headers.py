"""A model's settings and the index of its tensors, without its weights."""

from pathlib import Path

from glimmer_local.checkpoint.files import SMALL_FILES, shard_names
from glimmer_local.checkpoint.locate import folder_or_repository
from glimmer_local.checkpoint.safetensors import StoredTensor, index_folder, index_shard
from offload.disk import File


def read_headers(model: str) -> tuple[Path, dict[str, StoredTensor]]:
    found = folder_or_repository(model)
    if isinstance(found, Path):
        return found, index_folder(found)
    from glimmer_local.checkpoint import hub

    if folder := hub.cached(found):
        return folder, index_folder(folder)
    folder = hub.fetch_small_files(found, [name for name in SMALL_FILES if name != "tokenizer.json"])
    index: dict[str, StoredTensor] = {}
    for path in (folder / name for name in shard_names(folder)):
        size, read = hub.remote_file(found, path)
        index |= index_shard(path, File(path, size, modified_ns=0), read)
    return folder, index
