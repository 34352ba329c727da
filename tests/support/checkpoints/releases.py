"""The published 30B releases as sparse files: every real name, shape and length, and no bytes."""

import csv
import json
import lzma
import shutil

from benchmarks.synthetic import write_safetensors
from glimmer_local.checkpoint.safetensors import DTYPES
from quantized.formats.matrix import Stored

INVENTORIES = {"bf16": "bf16.tsv", "nvfp4": "redhat-nvfp4.derived.tsv"}


def inventory(shared, release):
    with (shared / "checkpoint" / "inventories" / INVENTORIES[release]).open() as file:
        return list(csv.DictReader(file, delimiter="\t"))


def sparse_release(shared, release, folder):
    source = shared / "checkpoint" / "Muse-Glimmer-30B"
    shutil.copytree(
        source, folder, copy_function=shutil.copyfile, ignore=shutil.ignore_patterns("*.xz", "*.index.json")
    )
    folder.chmod(0o755)
    (folder / "tokenizer.json").write_bytes(lzma.decompress((source / "tokenizer.json.xz").read_bytes()))
    shards, weight_map = {}, {}
    for row in inventory(shared, release):
        shard = weight_map[row["name"]] = row.get("file") or "model-00001-of-00001.safetensors"
        shards.setdefault(shard, {})[row["name"]] = _stored(row)
    for shard, tensors in shards.items():
        write_safetensors(folder / shard, tensors, sparse=True)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def sparse_assistant(shared, folder):
    shutil.copyfile(shared / "checkpoint" / "Muse-Glimmer-30B-assistant" / "config.json", folder / "config.json")
    with (shared / "checkpoint" / "inventories" / "assistant-bf16.tsv").open() as file:
        tensors = {row["name"]: _stored(row) for row in csv.DictReader(file, delimiter="\t")}
    write_safetensors(folder / "model.safetensors", tensors, sparse=True)
    return folder


def _stored(row):
    return Stored(DTYPES[row["dtype"]], tuple(map(int, row["shape"].split("x"))))
