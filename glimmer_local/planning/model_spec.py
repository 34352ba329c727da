"""All that can be known of a model from its headers and the loading options, before any weight is read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from glimmer_local.checkpoint.drafters import DrafterCheckpoint
from glimmer_local.checkpoint.formats import FORMATS_READ, UNUSED_SUFFIXES, find_matrix
from glimmer_local.checkpoint.source import Checkpoint
from glimmer_local.checkpoint.tensors import Index, StoredTensor
from glimmer_local.errors import CheckpointError, InputError
from glimmer_local.media.glimmer_images import GlimmerImages
from glimmer_local.media.glimmer_videos import GlimmerVideos
from glimmer_local.media.tiled_images import TiledImages
from glimmer_local.model.cache import CacheLayout
from glimmer_local.model.config import (
    DrafterConfig,
    GlimmerVisionConfig,
    VisionConfig,
    read_config,
    read_drafter_config,
)
from glimmer_local.model.decoder import Decoder
from glimmer_local.model.drafter import drafter_units
from glimmer_local.model.towers.glimmer import GlimmerTower
from glimmer_local.model.towers.siglip import SiglipTower
from glimmer_local.model.towers.vit import Tower
from glimmer_local.options import LoadOptions
from glimmer_local.planning.bank_spec import BankSpec, make_bank_spec
from glimmer_local.prompt.builder import ImageProcessor
from glimmer_local.units import parse_tokens
from quantized.formats.dense import Dense
from quantized.formats.int8 import Int8
from quantized.formats.matrix import Format, Matrix
from quantized.formats.nf4 import NF4
from quantized.formats.nvfp4 import NVFP4
from quantized.kvarn import HEAD_SIZES, Codec

PACKED_AT_LOAD: dict[str, Format] = {"int8": Int8(), "nvfp4": NVFP4(), "nf4": NF4()}
VISION_PREFIXES = ("model.vision_", "model.connector.")
OTHER_DRAFTERS = {
    "candidate_selector": "DFlash2",
    "attention_conv": "DFlash2",
    "markov_head": "DSpark",
    "confidence_head": "DSpark",
}


@dataclass(frozen=True)
class Embedding:
    """The table stays in its file: only the rows in use are read."""

    table: StoredTensor
    width: int

    def rows(self, token_ids: Sequence[int]) -> Tensor:
        rows, format = self.table.rows(token_ids), self.table.format
        return Matrix(format, (len(rows), self.width), {"weight": rows}).expand() if format else rows


@dataclass(frozen=True)
class Vision:
    config: VisionConfig
    tower: Tower
    bank_specs: list[BankSpec]
    processor: ImageProcessor
    videos: GlimmerVideos | None


@dataclass(frozen=True)
class Drafting:
    name: str
    config: DrafterConfig
    bank_specs: list[BankSpec]


@dataclass(frozen=True)
class ModelSpec:
    context: int
    codec: Codec | None  # of the cache
    decoder: Decoder
    embedding: Embedding
    blocks: list[BankSpec]
    head: BankSpec
    head_format: str  # as `--head` would name it
    vision: Vision | None
    drafter: Drafting | None = None

    @property
    def bank_specs(self) -> list[BankSpec]:
        extras = (bank_spec for part in (self.vision, self.drafter) if part for bank_spec in part.bank_specs)
        return [*self.blocks, self.head, *extras]

    def cache_layout(self, dtype: torch.dtype) -> CacheLayout:
        return CacheLayout(
            self.decoder.config, self.context, dtype, self.codec, self.drafter.config if self.drafter else None
        )

    @property
    def vocabulary(self) -> int:
        return self.decoder.config.vocabulary


def read_model_spec(checkpoint: Checkpoint, options: LoadOptions) -> ModelSpec:
    config, index = read_config(checkpoint.config), checkpoint.index
    text = replace(config.text, tied_head=config.text.tied_head and "lm_head.weight" not in index)
    context = text.max_context if options.context is None else parse_tokens(options.context, "--context")
    if context > text.max_context:
        raise InputError(f"--context {context} is beyond this model's maximum of {text.max_context} tokens.")
    decoder = Decoder(text)
    blocks = [make_bank_spec(unit, index, PACKED_AT_LOAD.get(options.quantize)) for unit in decoder.block_units()]
    head_format = _head_format(options, blocks)
    head = make_bank_spec(decoder.head_unit(), index, PACKED_AT_LOAD.get(head_format))
    spec = ModelSpec(
        context=context,
        codec=_codec(options.kv_cache, text.head_size),
        decoder=decoder,
        embedding=_embedding(index, decoder),
        blocks=blocks,
        head=head,
        head_format=head_format if head.to_pack else "exact",  # one that is stored packed stays as it is
        vision=_vision(checkpoint, config.vision, options) if config.vision and not options.text_only else None,
    )
    _check_all_used(index, spec.bank_specs, (decoder.embedding_name, *VISION_PREFIXES * options.text_only))
    return spec


def with_drafter(spec: ModelSpec, checkpoint: DrafterCheckpoint, options: LoadOptions) -> ModelSpec:
    for part, design in OTHER_DRAFTERS.items():
        if any(part in name for name in checkpoint.index):
            raise CheckpointError(
                f"{checkpoint.name} is a {design} drafter: it has a {part}. glimmer runs plain DFlash."
            )
    config = read_drafter_config(checkpoint.config, spec.decoder.config)
    bank_specs = [
        make_bank_spec(unit, checkpoint.index, NVFP4() if options.dtype == "auto" else None)
        for unit in drafter_units(config)
    ]
    _check_all_used(checkpoint.index, bank_specs, ())
    return replace(spec, drafter=Drafting(checkpoint.name, config, bank_specs))


def _embedding(index: Index, decoder: Decoder) -> Embedding:
    name, text = decoder.embedding_name, decoder.config
    table, *scales = find_matrix(index, name.removesuffix(".weight"), (text.vocabulary, text.width)).tensors.values()
    if scales:
        raise CheckpointError(
            f"{name} in {table.file.path.name} is quantized. Get a release that leaves it in 16 bits."
        )
    return Embedding(table, text.width)


def _codec(name: str | None, head_size: int) -> Codec | None:
    if name == "exact" or (name is None and head_size not in HEAD_SIZES):
        return None
    if head_size not in HEAD_SIZES:
        raise InputError(f"{name} is for heads of 64 or 128, and this model's are {head_size}. Use --kv-cache exact.")
    key_bits, value_bits = map(int, (name or "k5v4").removeprefix("k").split("v"))
    return Codec(key_bits, value_bits, head_size)


def _head_format(options: LoadOptions, blocks: list[BankSpec]) -> str:
    if options.head != "auto":
        return options.head
    packed = any(not isinstance(format, Dense) for bank_spec in blocks for format in bank_spec.formats.values())
    return "int8" if packed and options.dtype == "auto" else "exact"


def _vision(checkpoint: Checkpoint, config: VisionConfig, options: LoadOptions) -> Vision:
    path, index, cap = checkpoint.path, checkpoint.index, options.image_max_tokens
    if not any(name.startswith("model.vision_") for name in index):
        raise CheckpointError(f"{path} holds no vision weights. Use --text-only, or the full release.")
    tower: Tower
    processor: ImageProcessor
    videos = None
    if isinstance(config, GlimmerVisionConfig):
        tower, processor = GlimmerTower(config), GlimmerImages(checkpoint.images(), cap)
        videos = GlimmerVideos(checkpoint.videos(), config.patch_size * config.merge, processor.max_tokens)
    else:
        tower, processor = (
            SiglipTower(config),
            TiledImages(checkpoint.images(), (config.table_side // config.merge) ** 2, cap),
        )
    if processor.token_pixels != (config.patch_size * config.merge) ** 2:
        raise CheckpointError(f"The image settings in {path} do not match its config.json. Download both again.")
    return Vision(config, tower, [make_bank_spec(unit, index) for unit in tower.units()], processor, videos)


def _check_all_used(index: Index, bank_specs: list[BankSpec], other_prefixes: tuple[str, ...]) -> None:
    """A tensor that we would skip is arithmetic that we would leave out."""
    for name in sorted(set(index).difference(*(bank_spec.sources for bank_spec in bank_specs))):
        if not name.endswith(UNUSED_SUFFIXES) and not name.startswith(other_prefixes):
            raise CheckpointError(f"{index[name].file.path.name} holds an unexpected tensor, {name}. {FORMATS_READ}")
