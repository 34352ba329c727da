"""Which files make up a checkpoint folder."""

from pathlib import Path

from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.errors import CheckpointError

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "preprocessor_config.json",
    INDEX,
)


def shard_names(folder: Path) -> list[str]:
    if not (folder / INDEX).exists() or (folder / SINGLE).exists():  # the single file wins, as in transformers
        return [SINGLE]
    names = ConfigReader.read(folder / INDEX).section("weight_map").values.values()
    for name in names:
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
            raise CheckpointError(f"{folder / INDEX} lists {name!r}, which is not a safetensors file beside it.")
    return sorted(set(names))
