"""A folder as transformers saves it. Only JSON, the template and safetensors are read: never a pickle, and no code."""

from functools import partial
from pathlib import Path

from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.checkpoint.files import SINGLE, shard_names
from glimmer_local.checkpoint.safetensors import index_shard
from glimmer_local.checkpoint.source import Checkpoint, Files
from glimmer_local.checkpoint.tensors import StoredTensor
from glimmer_local.errors import CheckpointError

METHODS = (None, "compressed-tensors", "modelopt", "bitsandbytes")
# Before the release, and with `post_attention_layernorm` meaning another norm.
LEGACY_NAMES = (".output_gate_proj.", ".post_attn_norm.", ".post_ffn_norm.")


def open_folder(folder: Path, files: Files) -> Checkpoint:
    config = ConfigReader.read(folder / "config.json")
    quantization = config.section("quantization_config", required=False)
    quantization.choice("quant_method", METHODS)
    quantization.choice("transform_config", [None, {}])  # rotations that the activations would need too
    shards = shard_names(folder)
    if (
        shards == [SINGLE]
        and not (folder / SINGLE).exists()
        and (pickle := next(folder.glob("pytorch_model*.bin"), None))
    ):
        raise CheckpointError(f"{pickle} is a pickle, which could run code. Get the model's safetensors release.")
    index: dict[str, StoredTensor] = {}
    for name in shards:  # one module's tensors may lie in different shards
        with files.open(folder / name) as (file, read):
            index |= index_shard(folder / name, file, read)
    if legacy := next((name for name in index if any(mark in name for mark in LEGACY_NAMES)), None):
        raise CheckpointError(
            f"{index[legacy].file.path} has legacy tensor names, such as {legacy}, from before the model's release. "
            "Get a current export, such as -m glimmer."
        )
    return Checkpoint(
        path=folder,
        index=index,
        config=config,
        images=partial(image_settings, folder),
        videos=partial(_video_settings, folder),
        generation=partial(ConfigReader.read, folder / "generation_config.json", required=False),
        tokens=partial(ConfigReader.read, folder / "tokenizer_config.json"),
        template=partial(_template, folder),
        tokenizer=partial(_text, folder / "tokenizer.json"),
        tokenizer_path=folder / "tokenizer.json",
    )


def image_settings(folder: Path) -> ConfigReader:
    """Newer checkpoints nest what older ones keep in a file."""
    processor = ConfigReader.read(folder / "processor_config.json", required=False)
    if processor.get("image_processor"):
        return processor.section("image_processor")
    if (folder / "preprocessor_config.json").exists():
        return ConfigReader.read(folder / "preprocessor_config.json")
    raise CheckpointError(f"{folder} has no image settings in processor_config.json. Add it, or use --text-only.")


def _video_settings(folder: Path) -> ConfigReader:
    nested = ConfigReader.read(folder / "processor_config.json", required=False).section(
        "video_processor", required=False
    )
    return nested if nested.values else ConfigReader.read(folder / "video_preprocessor_config.json", required=False)


def _template(folder: Path) -> str:
    if (path := folder / "chat_template.jinja").exists():
        return _text(path)
    for name in ("chat_template.json", "tokenizer_config.json"):
        if isinstance(source := ConfigReader.read(folder / name, required=False).get("chat_template"), str):
            return source
    raise CheckpointError(f"{folder} has no chat template. Use the model's instruction-tuned release.")


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise CheckpointError(f"Cannot read {path}: {getattr(error, 'strerror', error)}. Download it again.") from error
