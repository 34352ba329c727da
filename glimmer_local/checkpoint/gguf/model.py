"""Muse Glimmer from GGUF files: the settings that their metadata holds, and those that it leaves out."""

from functools import partial
from math import isqrt
from pathlib import Path
from typing import Any

from glimmer_local.checkpoint.config_reader import MAX_LAYERS, ConfigReader
from glimmer_local.checkpoint.gguf import file_names, tokenizer
from glimmer_local.checkpoint.gguf.header import GgufFile, read_gguf
from glimmer_local.checkpoint.gguf.tensors import QK_NORM, drafter_tensors, text_tensors, vision_tensors
from glimmer_local.checkpoint.source import Checkpoint, Files, LocalFiles
from glimmer_local.checkpoint.tensors import Index
from glimmer_local.errors import CheckpointError

ARCHITECTURE = "muse-glimmer"
# The release's values for what no file records.
POST_NORM_EPS, VISION_ROPE_THETA, MAX_IMAGE_TOKENS = 1e-8, 10_000.0, 4096
SAMPLING = {"temperature": ("temp", 1.0), "top_p": ("top_p", 0.95), "top_k": ("top_k", 64), "min_p": ("min_p", 0.0)}
ROLES = {"clip": "a vision tower: give it as --mmproj", "dflash": "a drafter: give it as --draft"}


def open_gguf(path: Path, files: Files, mmproj: Path | None, text_only: bool) -> Checkpoint:
    model = _read_parts(path, files)
    metadata = model.metadata
    if role := ROLES.get(str(metadata.get("general.architecture"))):
        raise CheckpointError(f"{path} is {role}. For -m, give the text model's file.")
    metadata.choice("general.architecture", [ARCHITECTURE])
    text = _text_config(model, weights_are_here=isinstance(files, LocalFiles))
    config: dict[str, Any] = {"model_type": "muse_glimmer", "text_config": text}
    index = text_tensors(model.tensors, text["num_attention_heads"], text["num_key_value_heads"])
    images, why_no_vision = ConfigReader({}, str(path)), None
    if not text_only:
        try:
            tower = _tower(path, files, mmproj, text["hidden_size"])
        except CheckpointError as error:
            if mmproj:
                raise
            why_no_vision = str(error)  # whatever lies beside a model must not stop it from answering text
        else:
            config |= _vision_config(tower)
            index |= vision_tensors(tower.tensors, config["vision_config"]["num_attention_heads"])
            images = _image_settings(tower.metadata, config["vision_config"])
    return Checkpoint(
        path=path,
        index=index,
        config=ConfigReader(config, str(path)),
        images=lambda: images,
        videos=lambda: images,
        generation=partial(_generation, metadata),
        tokens=partial(tokenizer.named_tokens, metadata),
        template=partial(_template, metadata),
        tokenizer=partial(tokenizer.tokenizer_json, metadata),
        tokenizer_path=path,
        why_no_vision=why_no_vision,
    )


def open_drafter(path: Path, files: Files) -> tuple[ConfigReader, Index]:
    """A dflash file's config and tensors, as the publisher's safetensors release has them."""
    drafter = _read_parts(path, files)
    metadata = drafter.metadata
    metadata.choice("general.architecture", ["dflash"])
    taps = metadata.get("dflash.target_layers")
    if not isinstance(taps, list) or not all(type(tap) is int and tap > 0 for tap in taps):
        raise metadata.refuse("dflash.target_layers", "a list of layers")
    config = _shared_config(metadata, "dflash") | {
        "model_type": "muse_glimmer_assistant",
        "block_size": metadata.integer("dflash.block_size"),
        "mask_token_id": metadata.integer("tokenizer.ggml.mask_token_id", least=0),
        "target_layer_ids": [tap - 1 for tap in taps],  # llama.cpp counts the layer that a state goes into
    }
    return ConfigReader(config, str(path)), drafter_tensors(drafter.tensors)


def _read_parts(path: Path, files: Files) -> GgufFile:
    read = []
    for part in file_names.parts(path):
        with files.open(part) as (file, next_bytes):
            read.append(read_gguf(part, file, next_bytes))
    if (count := read[0].metadata.integer("split.count", 1, least=0)) > len(read):
        raise CheckpointError(
            f"{path} is one of {count} parts. Keep their names, which end as -00001-of-{count:05}.gguf does."
        )
    return GgufFile(read[0].metadata, {name: tensor for part in read for name, tensor in part.tensors.items()})


def _shared_config(metadata: ConfigReader, prefix: str) -> dict[str, Any]:
    def integer(key: str, most: int = 2**31) -> int:
        return metadata.integer(f"{prefix}.{key}", most=most)

    count, key = integer("block_count", MAX_LAYERS), f"{prefix}.attention.sliding_window_pattern"
    if isinstance(metadata.get(key), list):
        sliding = metadata.items(key, count, [], [True, False])
    else:  # every so many layers, one is full
        sliding = [(layer + 1) % metadata.integer(key, 4) != 0 for layer in range(count)]
    metadata.choice(f"{prefix}.rope.scaling.type", ["none"], "none")
    return {
        "num_hidden_layers": count,
        "max_position_embeddings": integer("context_length"),
        "hidden_size": integer("embedding_length"),
        "intermediate_size": integer("feed_forward_length"),
        "num_attention_heads": integer("attention.head_count"),
        "num_key_value_heads": integer("attention.head_count_kv"),
        "head_dim": integer("attention.key_length"),
        "rms_norm_eps": metadata.number(f"{prefix}.attention.layer_norm_rms_epsilon"),
        "sliding_window": integer("attention.sliding_window"),
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in sliding],
        "rope_parameters": {"rope_theta": metadata.number(f"{prefix}.rope.freq_base")},
    }


def _text_config(model: GgufFile, weights_are_here: bool) -> dict[str, Any]:
    metadata, config = model.metadata, _shared_config(model.metadata, ARCHITECTURE)
    table = model.tensors.get("token_embd.weight")
    return config | {
        "vocab_size": table.shape[0] if table else 1,
        "tie_word_embeddings": False,
        "layer_rope_theta": [int(kind == "sliding_attention") for kind in config["layer_types"]],
        "qk_scale_factor": _query_scale(model.tensors, config["head_dim"]) if weights_are_here else 1.0,
        "post_norm_eps": POST_NORM_EPS,
        "output_multiplier": metadata.number(f"{ARCHITECTURE}.logit_scale"),
        "final_logit_softcapping": metadata.number(f"{ARCHITECTURE}.final_logit_softcapping"),
    }


def _query_scale(tensors: Index, head_size: int) -> float | None:
    """Nothing records it but the two norms that the converter invents, each of which is one number many times."""
    factors: dict[str, float] = {}
    for name, tensor in tensors.items():
        if match := QK_NORM.fullmatch(name):
            values = tensor.read().float() if tensor.shape == (head_size,) else None
            if values is None or not values.eq(factors.setdefault(match[1], float(values[0]))).all():
                raise CheckpointError(
                    f"{name} in {tensor.file.path} is not the constant that it should be. Download it again."
                )
    return factors["q"] * factors.get("k", 1.0) if "q" in factors else None


def _tower(model: Path, files: Files, given: Path | None, width: int) -> GgufFile:
    errors = []
    for path in [given] if given else file_names.towers(files.beside(model), model):
        try:
            tower = _read_parts(path, LocalFiles() if given else files)
            kind = tower.metadata.get("clip.projector_type", tower.metadata.get("clip.vision.projector_type"))
            projection = tower.tensors.get("mm.2.weight")
            if kind != ARCHITECTURE or not projection or projection.shape[0] != width:
                raise CheckpointError(
                    f"{path} is not the mmproj of {model.name}, but from another model. Give its own as --mmproj."
                )
            return tower
        except CheckpointError as error:
            errors.append(error)
    raise (
        errors[0] if errors else CheckpointError(f"There is no mmproj file beside {model}. For images, give --mmproj.")
    )


def _vision_config(tower: GgufFile) -> dict[str, Any]:
    metadata = tower.metadata

    def rows(name: str) -> int:
        return tower.tensors[name].shape[0] if name in tower.tensors else 1

    for key in metadata.values:
        if key.endswith(("use_ij_pos_encoding", "video_compression_ratio")):
            metadata.choice(key, [1 if key.endswith("ratio") else False])
    side = isqrt(rows("v.position_embd.weight"))
    vision = {
        "hidden_size": metadata.integer("clip.vision.embedding_length"),
        "intermediate_size": metadata.integer("clip.vision.feed_forward_length"),
        "num_hidden_layers": metadata.integer("clip.vision.block_count", most=MAX_LAYERS),
        "num_attention_heads": metadata.integer("clip.vision.attention.head_count"),
        "layer_norm_eps": metadata.number("clip.vision.attention.layer_norm_epsilon"),
        "patch_size": metadata.integer("clip.vision.patch_size"),
        "merge_size": metadata.integer("clip.vision.spatial_merge_size", 2),
        "patch_temporal": 1,
        "pos_emb_height": side,
        "pos_emb_width": side,
        "hidden_act": "gelu",
        "rope_parameters": {"rope_theta": VISION_ROPE_THETA},
    }
    return {"vision_config": vision, "projector_hidden_size": rows("mm.0.weight"), "projector_hidden_act": "gelu"}


def _image_settings(metadata: ConfigReader, vision: dict[str, Any]) -> ConfigReader:
    values = {key: metadata.get(f"clip.vision.{key}") for key in ("image_mean", "image_std")}
    values |= {
        "patch_size": vision["patch_size"],
        "merge_size": vision["merge_size"],
        "max_image_tokens": MAX_IMAGE_TOKENS,
    }
    return ConfigReader(values, metadata.origin)


def _generation(metadata: ConfigReader) -> ConfigReader:
    values = {name: metadata.get(f"general.sampling.{key}", usual) for name, (key, usual) in SAMPLING.items()}
    return ConfigReader(values | {"do_sample": True, "eos_token_id": tokenizer.stop_ids(metadata)}, metadata.origin)


def _template(metadata: ConfigReader) -> str:
    if not isinstance(template := metadata.get("tokenizer.chat_template"), str):
        raise metadata.refuse("tokenizer.chat_template", "a chat template")
    return template
