"""Opens Muse Glimmer's GGUF files: the text model with its vision tower, or the drafter."""

from functools import partial
from pathlib import Path
from typing import Any

from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.checkpoint.gguf import configs, file_names, tokenizer
from glimmer_local.checkpoint.gguf.header import GgufFile, read_gguf
from glimmer_local.checkpoint.gguf.tensors import drafter_tensors, text_tensors, vision_tensors
from glimmer_local.checkpoint.source import Checkpoint, Files, LocalFiles
from glimmer_local.checkpoint.tensors import Index
from glimmer_local.errors import CheckpointError

# What to say of a file that was given as the text model, by its architecture.
OTHER_ROLES = {"clip": "a vision tower: give it as --mmproj", "dflash": "a drafter: give it as --draft"}


def open_gguf(path: Path, files: Files, mmproj: Path | None, text_only: bool) -> Checkpoint:
    """Without `mmproj`, the tower is looked for beside the model."""
    model = _read_parts(path, files)
    metadata = model.metadata
    if role := OTHER_ROLES.get(str(metadata.get("general.architecture"))):
        raise CheckpointError(f"{path} is {role}. For -m, give the text model's file.")
    metadata.choice("general.architecture", [configs.ARCHITECTURE])
    text = configs.text_config(model, can_read_weights=isinstance(files, LocalFiles))
    config: dict[str, Any] = {"model_type": "muse_glimmer", "text_config": text}
    index = text_tensors(model.tensors, text["num_attention_heads"], text["num_key_value_heads"])

    tower = None
    why_no_vision = None
    if mmproj and not text_only:
        tower = _read_tower(mmproj, LocalFiles(), path, text["hidden_size"])
    elif not text_only:
        try:
            tower = _find_tower(path, files, text["hidden_size"])
        except CheckpointError as error:  # Whatever lies beside a model must not stop it from answering text.
            why_no_vision = str(error)

    image_settings = ConfigReader({}, str(path))
    if tower:
        vision = configs.vision_config(tower)
        config["vision_config"] = vision
        config |= configs.projector_config(tower)
        index |= vision_tensors(tower.tensors, vision["num_attention_heads"])
        image_settings = configs.image_settings(tower.metadata, vision)

    return Checkpoint(
        path=path,
        index=index,
        config=ConfigReader(config, str(path)),
        images=lambda: image_settings,
        videos=lambda: image_settings,
        generation=partial(configs.generation_config, metadata),
        tokens=partial(tokenizer.named_tokens, metadata),
        template=partial(_read_template, metadata),
        tokenizer=partial(tokenizer.tokenizer_json, metadata),
        tokenizer_path=path,
        why_no_vision=why_no_vision,
    )


def open_drafter(path: Path, files: Files) -> tuple[ConfigReader, Index]:
    """A dflash file's config and tensors, as the publisher's safetensors release has them."""
    drafter = _read_parts(path, files)
    drafter.metadata.choice("general.architecture", ["dflash"])
    config = ConfigReader(configs.drafter_config(drafter.metadata), str(path))
    return config, drafter_tensors(drafter.tensors)


def _read_parts(path: Path, files: Files) -> GgufFile:
    """A split model reads as one file, with the metadata of its first part."""
    parts = []
    for part_path in file_names.parts(path):
        with files.open(part_path) as (file, read):
            parts.append(read_gguf(part_path, file, read))
    metadata = parts[0].metadata
    part_count = metadata.integer("split.count", 1, least=0)
    if part_count > len(parts):
        raise CheckpointError(
            f"{path} is one of {part_count} parts. Keep their names, which end as -00001-of-{part_count:05}.gguf does."
        )
    return GgufFile(metadata, {name: tensor for part in parts for name, tensor in part.tensors.items()})


def _find_tower(model: Path, files: Files, hidden_size: int) -> GgufFile:
    """The likeliest mmproj file beside the model that suits it. If none does, the likeliest one's error is raised."""
    errors = []
    for path in file_names.towers(files.beside(model), model):
        try:
            return _read_tower(path, files, model, hidden_size)
        except CheckpointError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    raise CheckpointError(f"There is no mmproj file beside {model}. For images, give --mmproj.")


def _read_tower(path: Path, files: Files, model: Path, hidden_size: int) -> GgufFile:
    tower = _read_parts(path, files)
    # Converters spell this key in two ways.
    projector_type = tower.metadata.get("clip.projector_type", tower.metadata.get("clip.vision.projector_type"))
    projection = tower.tensors.get("mm.2.weight")
    if projector_type != configs.ARCHITECTURE or not projection or projection.shape[0] != hidden_size:
        raise CheckpointError(
            f"{path} is not the mmproj of {model.name}, but from another model. Give its own as --mmproj."
        )
    return tower


def _read_template(metadata: ConfigReader) -> str:
    template = metadata.get("tokenizer.chat_template")
    if not isinstance(template, str):
        raise metadata.refuse("tokenizer.chat_template", "a chat template")
    return template
