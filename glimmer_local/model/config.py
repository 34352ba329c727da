"""Both model families and the drafter, as read from config.json. The families differ by these values and towers."""

from dataclasses import dataclass

from glimmer_local.checkpoint.config_reader import MAX_LAYERS, ConfigReader

ACTIVATIONS = {"gelu": "none", "gelu_pytorch_tanh": "tanh"}  # to torch's `approximate`


@dataclass(frozen=True)
class Layer:
    window: int | None  # keys that a query sees, its own included; None for all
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
    prefix: str
    tied_head: bool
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
    windowed: tuple[bool, ...]  # for each layer
    eps: float
    gelu: str
    patch_size: int
    table_side: int  # of the position table, in patches. It is also the side of a window.
    merge: int  # patches along each side of one token
    out_width: int


@dataclass(frozen=True)
class GlimmerVisionConfig(VisionConfig):
    time_slots: int
    rope_theta: float
    adapter_width: int
    adapter_gelu: str


@dataclass(frozen=True)
class ModelConfig:
    text: TextConfig
    vision: VisionConfig | None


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
    block: int  # the last token and the masks after it
    mask_id: int
    taps: tuple[int, ...]  # the target's layers whose outputs it reads


def read_drafter_config(config: ConfigReader, target: TextConfig) -> DrafterConfig:
    config.choice("architectures", [None, ["MuseGlimmerAssistantModel"]])
    config.choice("model_type", ["muse_glimmer_assistant"])
    config.choice("hidden_act", ["silu"], "silu")
    count, heads, taps = (
        config.integer("num_hidden_layers", most=MAX_LAYERS),
        config.integer("num_attention_heads"),
        config.get("target_layer_ids"),
    )
    config.items("layer_types", count, ["sliding_attention"] * count, ["sliding_attention"])
    if config.integer("hidden_size") != target.width:
        raise config.refuse("hidden_size", f"the model's {target.width}: this drafter is for another model")
    if not isinstance(taps, list) or not taps or not all(tap in range(len(target.layers)) for tap in taps):
        raise config.refuse("target_layer_ids", f"some of the model's {len(target.layers)} layers")
    if heads % config.integer("num_key_value_heads"):
        raise config.refuse("num_key_value_heads", f"a divisor of {heads}")
    return DrafterConfig(
        width=target.width,
        mlp_width=config.integer("intermediate_size"),
        heads=heads,
        kv_heads=config.integer("num_key_value_heads"),
        head_size=config.integer("head_dim"),
        layers=count,
        window=config.integer("sliding_window"),
        rope_theta=_rope_theta(config, "default"),
        eps=config.number("rms_norm_eps"),
        block=config.integer("block_size", least=2, most=16),
        mask_id=config.integer("mask_token_id", least=0, most=target.vocabulary - 1),
        taps=tuple(map(int, taps)),
    )


def read_config(config: ConfigReader) -> ModelConfig:
    family = config.choice("model_type", ("muse_glimmer", "idefics3", "llama"))
    if family == "llama":
        return ModelConfig(_text(config, config, "model.", None), None)
    text, vision = config.section("text_config"), config.section("vision_config", required=False)
    if family == "idefics3":
        text.choice("model_type", ["llama"], "llama")
        return ModelConfig(_text(config, text, "model.text_model.", None), _siglip(config, text, vision))
    extras = GlimmerText(
        query_scale=text.number("qk_scale_factor"),
        post_norm_eps=text.number("post_norm_eps"),
        logit_scale=text.number("output_multiplier"),
        logit_cap=text.number("final_logit_softcapping"),
    )
    return ModelConfig(
        _text(config, text, "model.language_model.", extras),
        _glimmer_vision(config, text, vision) if vision.values else None,
    )


def _text(config: ConfigReader, text: ConfigReader, prefix: str, glimmer: GlimmerText | None) -> TextConfig:
    text.choice("hidden_activation" if glimmer else "hidden_act", ["silu"], "silu")
    for key in ("attention_bias", "mlp_bias", "rope_interleaved"):
        text.choice(key, [False], False)
    count, heads = text.integer("num_hidden_layers", most=MAX_LAYERS), text.integer("num_attention_heads")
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
        layers=_glimmer_layers(text, count) if glimmer else (Layer(window=None, rotary=True),) * count,
        rope_theta=_rope_theta(text, "default"),
        eps=text.number("rms_norm_eps"),
        max_context=text.integer("max_position_embeddings"),
        glimmer=glimmer,
    )


def _glimmer_layers(text: ConfigReader, count: int) -> tuple[Layer, ...]:
    kinds = ("full_attention", "sliding_attention")
    usually_local = [(count - 1 - layer) % 4 != 0 for layer in range(count)]
    types = text.items("layer_types", count, [kinds[local] for local in usually_local], kinds)
    # As in transformers, a layer's theta only says whether it has rope; the angle comes from `rope_parameters`.
    thetas = text.items("layer_rope_theta", count, [int(local) for local in usually_local])
    return tuple(
        Layer(text.integer("sliding_window") if kind == "sliding_attention" else None, rotary=theta != 0)
        for kind, theta in zip(types, thetas, strict=True)
    )


def _rope_theta(section: ConfigReader, *types: str) -> float:
    section.choice("rope_scaling", [None])
    rope = section.section("rope_parameters", required=False)
    rope.choice("rope_type", types, types[0])
    return rope.number("rope_theta", section.number("rope_theta", 10_000))


def _vision_heads(vision: ConfigReader, head_multiple: int) -> int:
    heads = vision.integer("num_attention_heads")
    if vision.integer("hidden_size") % (heads * head_multiple):
        raise vision.refuse("hidden_size", f"a multiple of {heads * head_multiple}")
    return heads


def _glimmer_vision(config: ConfigReader, text: ConfigReader, vision: ConfigReader) -> GlimmerVisionConfig:
    for section in (config, vision):  # keys of later releases that change the arithmetic
        section.choice("use_ij_pos_encoding", [False], False)
        section.choice("video_compression_ratio", [1], 1)
    count, kinds = vision.integer("num_hidden_layers", most=MAX_LAYERS), ("full_attention", "window_attention")
    usual = [kinds[layer % 4 != 3 and layer != count - 1] for layer in range(count)]
    side = vision.integer("pos_emb_height")
    vision.choice("pos_emb_width", [side])
    return GlimmerVisionConfig(
        width=vision.integer("hidden_size"),
        mlp_width=vision.integer("intermediate_size"),
        heads=_vision_heads(vision, 4),
        windowed=tuple(kind == "window_attention" for kind in vision.items("layer_types", count, usual, kinds)),
        eps=vision.number("layer_norm_eps"),
        gelu=ACTIVATIONS[vision.choice("hidden_act", ACTIVATIONS)],
        patch_size=vision.integer("patch_size"),
        table_side=side,
        merge=vision.integer("merge_size"),
        out_width=text.integer("hidden_size"),
        time_slots=vision.integer("patch_temporal"),
        rope_theta=_rope_theta(vision, "default", "axial"),
        adapter_width=config.integer("projector_hidden_size"),
        adapter_gelu=ACTIVATIONS[config.choice("projector_hidden_act", ACTIVATIONS)],
    )


def _siglip(config: ConfigReader, text: ConfigReader, vision: ConfigReader) -> VisionConfig:
    return VisionConfig(
        width=vision.integer("hidden_size"),
        mlp_width=vision.integer("intermediate_size"),
        heads=_vision_heads(vision, 1),
        windowed=(False,) * vision.integer("num_hidden_layers", most=MAX_LAYERS),
        eps=vision.number("layer_norm_eps"),
        gelu=ACTIVATIONS[vision.choice("hidden_act", ACTIVATIONS)],
        patch_size=vision.integer("patch_size"),
        table_side=vision.integer("image_size") // vision.integer("patch_size"),
        merge=config.integer("scale_factor"),
        out_width=text.integer("hidden_size"),
    )
