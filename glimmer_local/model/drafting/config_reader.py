"""A drafter's config.json. DFlash comes in Meta's form, and DFlash 2 in its authors', which 1.5's drafter has too."""

from glimmer_local.checkpoint.config_reader import MAX_LAYERS, ConfigReader
from glimmer_local.model.config import DFlash2Config, DrafterConfig, TextConfig, read_rope_theta
from glimmer_local.model.tree import PATH_ROWS

DFLASH_ARCHITECTURE = ["MuseGlimmerAssistantModel"]
DFLASH2_ARCHITECTURE = ["DFlash2DraftModel"]
DFLASH_CANDIDATES = 16  # as many as the published DFlash 2 keeps
MAX_CANDIDATES = 64
MAX_CONV_TAPS = PATH_ROWS


def read_drafter_config(config: ConfigReader, target: TextConfig) -> DrafterConfig:
    architecture = config.choice("architectures", [None, DFLASH_ARCHITECTURE, DFLASH2_ARCHITECTURE])
    if architecture == DFLASH2_ARCHITECTURE:
        # A setting may be at the top or under `dflash_config`, which wins.
        nested = config.section("dflash_config")
        settings = ConfigReader(config.values | nested.values, config.origin)
        dflash2 = _read_dflash2(settings, target.width)
        candidates = settings.integer("selector_top_k", most=MAX_CANDIDATES)
        # Its queries see distances below the window, where those of Meta's drafter see the window itself too.
        window = config.integer("sliding_window", settings.get("swa_window_size"), least=2) - 1
    else:
        config.choice("model_type", ["muse_glimmer_assistant"])
        settings = config
        dflash2 = None
        candidates = DFLASH_CANDIDATES
        window = config.integer("sliding_window")

    config.choice("hidden_act", ["silu"], "silu")
    count = config.integer("num_hidden_layers", most=MAX_LAYERS)
    heads = config.integer("num_attention_heads")
    taps = settings.get("target_layer_ids")
    config.items("layer_types", count, ["sliding_attention"] * count, ["sliding_attention"])
    if config.integer("hidden_size") != target.width:
        raise config.refuse("hidden_size", f"the model's {target.width}: this drafter is for another model")
    if not isinstance(taps, list) or not taps or not all(tap in range(len(target.layers)) for tap in taps):
        raise settings.refuse("target_layer_ids", f"some of the model's {len(target.layers)} layers")
    if heads % config.integer("num_key_value_heads"):
        raise config.refuse("num_key_value_heads", f"a divisor of {heads}")
    return DrafterConfig(
        width=target.width,
        mlp_width=config.integer("intermediate_size"),
        heads=heads,
        kv_heads=config.integer("num_key_value_heads"),
        head_size=config.integer("head_dim"),
        layers=count,
        window=window,
        rope_theta=read_rope_theta(config, "default"),
        eps=config.number("rms_norm_eps"),
        block=settings.integer("block_size", least=2, most=PATH_ROWS),
        mask_id=settings.integer("mask_token_id", least=0, most=target.vocabulary - 1),
        taps=tuple(map(int, taps)),
        candidates=min(candidates, target.vocabulary),
        dflash2=dflash2,
    )


def _read_dflash2(settings: ConfigReader, width: int) -> DFlash2Config:
    for key in ("is_causal", "causal"):
        settings.choice(key, [False], False)
    settings.choice("no_rope_layers", [[]], [])
    settings.choice("rope_is_neox_style", [True], True)
    settings.choice("input_embedding_scale", [1], 1)
    group = settings.integer("conv_group_size")
    if width % group:
        raise settings.refuse("conv_group_size", f"a divisor of {width}")
    return DFlash2Config(
        conv_taps=settings.integer("conv_kernel_size", most=MAX_CONV_TAPS),
        conv_group=group,
        selector_rank=settings.integer("selector_rank"),
        logit_scale=settings.number("output_multiplier", 1),
        logit_cap=settings.number("final_logit_softcapping", 0),
    )
