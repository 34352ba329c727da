"""All that can be known of a model from its headers and the loading options, before any weight is read."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from glimmer_local.checkpoint.safetensors import StoredTensor
from glimmer_local.engine.recipe import FORMATS_READ, Index, Recipe, find, make_recipe
from glimmer_local.errors import CheckpointError, InputError
from glimmer_local.model.cache import CacheLayout
from glimmer_local.model.config import GlimmerVisionConfig, VisionConfig, read_config
from glimmer_local.model.decoder import Decoder
from glimmer_local.model.glimmer_tower import GlimmerTower
from glimmer_local.model.siglip_tower import SiglipTower
from glimmer_local.model.vit import Tower
from glimmer_local.options import LoadOptions
from glimmer_local.prompt.builder import ImageProcessor, read_image_processor
from glimmer_local.settings import Settings
from glimmer_local.units import parse_tokens
from quantized.dense import Dense
from quantized.int8 import Int8
from quantized.kvarn import HEAD_SIZES, Codec
from quantized.matrix import FLOATS, Packable, Stored
from quantized.nvfp4 import NVFP4

# Scales for quantized activations and caches, which a weight-only runtime has no use for, and a recomputable table.
UNUSED_SUFFIXES = (".input_global_scale", ".k_scale", ".v_scale", ".inv_freq")
HEAD_FORMATS: dict[str, type[Packable]] = {"int8": Int8, "nvfp4": NVFP4}


@dataclass(frozen=True)
class Vision:
    config: VisionConfig
    tower: Tower
    recipes: list[Recipe]
    processor: ImageProcessor


@dataclass(frozen=True)
class Blueprint:
    folder: Path
    context: int
    codec: Codec | None  # of the cache
    decoder: Decoder
    embedding: StoredTensor
    blocks: list[Recipe]
    head: Recipe
    head_format: str  # as `--head` would name it
    vision: Vision | None

    @property
    def recipes(self) -> list[Recipe]:
        return [*self.blocks, self.head, *(self.vision.recipes if self.vision else [])]

    def cache_layout(self, dtype: torch.dtype) -> CacheLayout:
        return CacheLayout(self.decoder.config, self.context, dtype, self.codec)

    @property
    def vocabulary(self) -> int:
        return self.decoder.config.vocabulary


def read_blueprint(folder: Path, index: Index, options: LoadOptions) -> Blueprint:
    config = read_config(Settings.read(folder / "config.json"))
    text = replace(config.text, tied_head=config.text.tied_head and "lm_head.weight" not in index)
    context = text.max_context if options.context is None else parse_tokens(options.context, "--context")
    if context > text.max_context:
        raise InputError(f"--context {context} is beyond this model's maximum of {text.max_context} tokens.")
    decoder = Decoder(text)
    pack_as = NVFP4 if options.quantize == "nvfp4" else None
    blocks = [make_recipe(unit, index, pack_as) for unit in decoder.block_units()]
    head_format = _head_format(options, blocks)
    head = make_recipe(decoder.head_unit(), index, HEAD_FORMATS.get(head_format))
    blueprint = Blueprint(
        folder=folder,
        context=context,
        codec=_codec(options.kv_cache, text.head_size),
        decoder=decoder,
        embedding=find(index, decoder.embedding_name, Stored(FLOATS, (text.vocabulary, text.width))),
        blocks=blocks,
        head=head,
        head_format=head_format if head.to_pack else "exact",  # one that is stored packed stays as it is
        vision=_vision(folder, config.vision, index, options) if config.vision and not options.text_only else None,
    )
    _check_all_used(blueprint, index, options.text_only)
    return blueprint


def _codec(name: str | None, head_size: int) -> Codec | None:
    if name == "exact" or (name is None and head_size not in HEAD_SIZES):
        return None
    if head_size not in HEAD_SIZES:
        raise InputError(f"{name} is for heads of 64 or 128, and this model's are {head_size}. Use --kv-cache exact.")
    key_bits, value_bits = map(int, (name or "k5v4").removeprefix("k").split("v"))
    return Codec(key_bits, value_bits, head_size)


def _head_format(options: LoadOptions, blocks: list[Recipe]) -> str:
    if options.head != "auto":
        return options.head
    packed = any(kind is not Dense for recipe in blocks for kind in recipe.formats.values())
    return "int8" if packed and options.dtype == "auto" else "exact"


def _vision(folder: Path, config: VisionConfig, index: Index, options: LoadOptions) -> Vision:
    tower: Tower
    if isinstance(config, GlimmerVisionConfig):
        tower, tile_tokens = GlimmerTower(config), None
    else:
        tower, tile_tokens = SiglipTower(config), (config.table_side // config.merge) ** 2
    if not any(name.startswith("model.vision_") for name in index):
        raise CheckpointError(f"{folder} holds no vision weights. Use --text-only, or the full release.")
    processor = read_image_processor(folder, tile_tokens, options.image_max_tokens)
    if processor.token_pixels != (config.patch_size * config.merge) ** 2:
        raise CheckpointError(f"The image settings in {folder} do not match its config.json. Download both again.")
    return Vision(config, tower, [make_recipe(unit, index) for unit in tower.units()], processor)


def _check_all_used(blueprint: Blueprint, index: Index, text_only: bool) -> None:
    """A tensor that we would skip is arithmetic that we would leave out."""
    used = {blueprint.decoder.embedding_name}.union(*(recipe.sources for recipe in blueprint.recipes))
    for name in sorted(index.keys() - used):
        if not name.endswith(UNUSED_SUFFIXES) and not (
            text_only and name.startswith(("model.vision_", "model.connector."))
        ):
            raise CheckpointError(f"{index[name].file.path.name} holds an unexpected tensor, {name}. {FORMATS_READ}")
