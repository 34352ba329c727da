"""Both model families and the drafter, as read from config.json. The families differ by these values and towers."""

from dataclasses import dataclass
from math import isqrt

from glimmer_local.checkpoint.config_reader import MAX_LAYERS, ConfigReader

GELU_APPROXIMATIONS = {"gelu": "none", "gelu_pytorch_tanh": "tanh"}  # from config.json's name to torch's `approximate`
DEFAULT_ROPE_THETA = 10_000  # as in transformers
FULL_ATTENTION_PERIOD = 4  # Unless config.json lists them, every fourth of Muse Glimmer's layers sees everything.
MAX_VIDEO_COMPRESSION = 256  # One token of a video is then 32 by 32 patches, a whole window.


@dataclass(frozen=True)
class Layer:
    window: int | None  # how many keys a query sees, its own included, or None if it sees all
    rotary: bool


@dataclass(frozen=True)
class GlimmerText:
    """What Muse Glimmer adds to a Llama decoder. It also norms embeddings, gates attention and has four norms."""

    query_scale: float
    post_norm_eps: float
    logit_scale: float
    logit_cap: float


@dataclass(frozen=True)
class TextConfig:
    prefix: str  # of the names of its tensors
    tied_head: bool  # whether the head is the embedding table
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[Layer, ...]
    rope_theta: float
    eps: float
    max_context: int
    glimmer: GlimmerText | None


@dataclass(frozen=True)
class VisionConfig:
    width: int
    mlp_width: int
    heads: int
    windowed: tuple[bool, ...]  # whether each layer attends in windows
    eps: float
    gelu: str  # torch's `approximate`
    patch_size: int
    table_side: int  # of the position table, in patches. It is also the side of a window.
    merge: int  # patches along each side of one token
    out_width: int  # the decoder's width

    @property
    def head_size(self) -> int:
        return self.width // self.heads


@dataclass(frozen=True)
class GlimmerVisionConfig(VisionConfig):
    time_slots: int  # frames in one patch
    rope_theta: float
    adapter_width: int
    adapter_gelu: str
    ij_positions: bool  # Whether the position table is resampled to the image's own shape, as it is from 1.5 on.
    video_pool: int  # patches along each side of a square that is averaged into one, in a video


@dataclass(frozen=True)
class ModelConfig:
    text: TextConfig
    vision: VisionConfig | None


@dataclass(frozen=True)
class DFlash2Config:
    """What DFlash 2 adds to DFlash: convolutions in each block, and a selector among each position's candidates."""

    conv_taps: int
    conv_group: int  # adjacent channels that share the dynamic part of a kernel
    selector_rank: int
    logit_scale: float
    logit_cap: float  # 0 for none


@dataclass(frozen=True)
class DrafterConfig:
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    layers: int
    window: int  # how far a query sees, in both directions
    rope_theta: float
    eps: float
    block: int  # rows in a pass: the last token and the masks after it
    mask_id: int
    taps: tuple[int, ...]  # the target's layers whose outputs it reads
    candidates: int  # the tokens that are considered at each position
    dflash2: DFlash2Config | None

    @property
    def dynamic_width(self) -> int:
        """The outputs of a convolution's `kernel_projection`: one for each side, tap and group."""
        if not self.dflash2:
            return 0
        return 2 * self.dflash2.conv_taps * (self.width // self.dflash2.conv_group)


def read_config(config: ConfigReader) -> ModelConfig:
    family = config.choice("model_type", ("muse_glimmer", "idefics3", "llama"))
    if family == "llama":
        return ModelConfig(_read_text(config, config, "model.", glimmer=None), vision=None)
    text = config.section("text_config")
    vision = config.section("vision_config", required=False)
    if family == "idefics3":
        text.choice("model_type", ["llama"], "llama")
        return ModelConfig(
            _read_text(config, text, "model.text_model.", glimmer=None),
            _read_siglip(config, text, vision),
        )
    glimmer = GlimmerText(
        query_scale=text.number("qk_scale_factor"),
        post_norm_eps=text.number("post_norm_eps"),
        logit_scale=text.number("output_multiplier"),
        logit_cap=text.number("final_logit_softcapping"),
    )
    return ModelConfig(
        _read_text(config, text, "model.language_model.", glimmer),
        _read_glimmer_vision(config, text, vision) if vision.values else None,
    )


def _read_text(config: ConfigReader, text: ConfigReader, prefix: str, glimmer: GlimmerText | None) -> TextConfig:
    text.choice("hidden_activation" if glimmer else "hidden_act", ["silu"], "silu")
    for key in ("attention_bias", "mlp_bias", "rope_interleaved"):
        text.choice(key, [False], False)
    count = text.integer("num_hidden_layers", most=MAX_LAYERS)
    heads = text.integer("num_attention_heads")
    kv_heads = text.integer("num_key_value_heads", heads)
    head_size = text.integer("head_dim", text.integer("hidden_size") // heads)
    if heads % kv_heads:
        raise text.refuse("num_key_value_heads", f"a divisor of {heads}")
    if head_size % 2:
        raise text.refuse("head_dim", "an even number")
    return TextConfig(
        prefix=prefix,
        tied_head=bool(config.get("tie_word_embeddings", text.get("tie_word_embeddings"))),
        vocabulary=text.integer("vocab_size"),
        width=text.integer("hidden_size"),
        mlp_width=text.integer("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        layers=_read_glimmer_layers(text, count) if glimmer else (Layer(window=None, rotary=True),) * count,
        rope_theta=read_rope_theta(text, "default"),
        eps=text.number("rms_norm_eps"),
        max_context=text.integer("max_position_embeddings"),
        glimmer=glimmer,
    )


def _read_glimmer_layers(text: ConfigReader, count: int) -> tuple[Layer, ...]:
    """By default the last layer and every fourth before it see everything, and have no rope."""
    is_full = [(count - 1 - layer) % FULL_ATTENTION_PERIOD == 0 for layer in range(count)]
    default_types = ["full_attention" if full else "sliding_attention" for full in is_full]
    types = text.items("layer_types", count, default_types, ("full_attention", "sliding_attention"))
    # As in transformers, a layer's theta only says whether it has rope; the angle comes from `rope_parameters`.
    thetas = text.items("layer_rope_theta", count, [0 if full else 1 for full in is_full])
    layers = []
    for layer_type, theta in zip(types, thetas, strict=True):
        window = text.integer("sliding_window") if layer_type == "sliding_attention" else None
        layers.append(Layer(window, rotary=theta != 0))
    return tuple(layers)


def read_rope_theta(section: ConfigReader, *types: str) -> float:
    """Only unscaled rope of these types is accepted. The first is the default."""
    section.choice("rope_scaling", [None])
    rope = section.section("rope_parameters", required=False)
    rope.choice("rope_type", types, types[0])
    return rope.number("rope_theta", section.number("rope_theta", DEFAULT_ROPE_THETA))


def _read_vision_heads(vision: ConfigReader, head_multiple: int) -> int:
    """The number of heads, whose size must be a multiple of `head_multiple`."""
    heads = vision.integer("num_attention_heads")
    if vision.integer("hidden_size") % (heads * head_multiple):
        raise vision.refuse("hidden_size", f"a multiple of {heads * head_multiple}")
    return heads


def _read_glimmer_vision(config: ConfigReader, text: ConfigReader, vision: ConfigReader) -> GlimmerVisionConfig:
    ij_positions = bool(vision.choice("use_ij_pos_encoding", [False, True], False))
    ratio = vision.integer("video_compression_ratio", 1, most=MAX_VIDEO_COMPRESSION)
    if isqrt(ratio) ** 2 != ratio:
        raise vision.refuse("video_compression_ratio", "a square, such as 1, 4 or 9")
    for key, value in (("use_ij_pos_encoding", ij_positions), ("video_compression_ratio", ratio)):
        if config.get(key, value) != value:
            raise config.refuse(key, "the same value in vision_config")
    count = vision.integer("num_hidden_layers", most=MAX_LAYERS)
    side = vision.integer("pos_emb_height")
    vision.choice("pos_emb_width", [side])
    return GlimmerVisionConfig(
        width=vision.integer("hidden_size"),
        mlp_width=vision.integer("intermediate_size"),
        heads=_read_vision_heads(vision, head_multiple=4),  # Rope turns pairs of channels along each of two axes.
        windowed=_read_windowed(vision, count),
        eps=vision.number("layer_norm_eps"),
        gelu=_read_gelu(vision, "hidden_act"),
        patch_size=vision.integer("patch_size"),
        table_side=side,
        merge=vision.integer("merge_size"),
        out_width=text.integer("hidden_size"),
        time_slots=vision.integer("patch_temporal"),
        rope_theta=read_rope_theta(vision, "default", "axial"),
        adapter_width=config.integer("projector_hidden_size"),
        adapter_gelu=_read_gelu(config, "projector_hidden_act"),
        ij_positions=ij_positions,
        video_pool=isqrt(ratio),
    )


def _read_windowed(vision: ConfigReader, count: int) -> tuple[bool, ...]:
    """By default every fourth layer and the last see the whole image."""
    is_full = [number % FULL_ATTENTION_PERIOD == 0 or number == count for number in range(1, count + 1)]
    default_types = ["full_attention" if full else "window_attention" for full in is_full]
    types = vision.items("layer_types", count, default_types, ("full_attention", "window_attention"))
    return tuple(layer_type == "window_attention" for layer_type in types)


def _read_gelu(section: ConfigReader, key: str) -> str:
    return GELU_APPROXIMATIONS[section.choice(key, GELU_APPROXIMATIONS)]


def _read_siglip(config: ConfigReader, text: ConfigReader, vision: ConfigReader) -> VisionConfig:
    return VisionConfig(
        width=vision.integer("hidden_size"),
        mlp_width=vision.integer("intermediate_size"),
        heads=_read_vision_heads(vision, head_multiple=1),
        windowed=(False,) * vision.integer("num_hidden_layers", most=MAX_LAYERS),
        eps=vision.number("layer_norm_eps"),
        gelu=_read_gelu(vision, "hidden_act"),
        patch_size=vision.integer("patch_size"),
        table_side=vision.integer("image_size") // vision.integer("patch_size"),
        merge=config.integer("scale_factor"),
        out_width=text.integer("hidden_size"),
    )
