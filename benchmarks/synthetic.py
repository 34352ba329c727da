"""Muse Glimmer checkpoints with random weights, of any size, written a tensor at a time with no oracle installed.

python -m benchmarks.synthetic FOLDER    # 9 decoder and 8 vision blocks at the real shapes: 3 GiB
"""

import argparse
import json
from math import prod
from pathlib import Path

import tokenizers
import torch

from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.checkpoint.safetensors import header
from glimmer_local.model.config import read_config, read_drafter_config
from glimmer_local.model.decoder import Decoder
from glimmer_local.model.drafter import drafter_units
from glimmer_local.model.towers.glimmer import GlimmerTower
from quantized.formats.dense import Dense
from quantized.formats.matrix import Stored
from quantized.formats.nvfp4 import NVFP4

SPECIAL = [f"<|{name}|>" for name in ("begin_of_text", "eom", "eot", "start", "message", "image_start", "image_end")]
SPECIAL += ["<|patch|>", "<|video|>"]
IDS = {token: 256 + number for number, token in enumerate(SPECIAL)}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}<|message|>"
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<|patch|>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<|eot|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
SMALL_TEXT = dict(hidden_size=64, intermediate_size=96, num_attention_heads=4, head_dim=16, sliding_window=8)
SMALL_VISION = dict(hidden_size=32, intermediate_size=48, num_attention_heads=2, pos_emb_height=4, pos_emb_width=4)
FULL_SIZE_DRAFTER = dict(layers=5, taps=[1, 13, 25, 37, 49])  # as in the published drafter


def config(blocks, vision_blocks, text=(), vision=(), adapter_width=4096):
    """The 30B release's shapes, but for the block counts, a vocabulary of 512, and whatever is overridden."""
    text = dict(
        hidden_size=6656, intermediate_size=19968, num_attention_heads=32, num_key_value_heads=2, head_dim=128,
        num_hidden_layers=blocks, vocab_size=512, sliding_window=2048, max_position_embeddings=131072,
        rms_norm_eps=1e-5, post_norm_eps=1e-8, qk_scale_factor=3.87, output_multiplier=26**-0.5,
        final_logit_softcapping=20.0, rope_parameters={"rope_theta": 500000.0, "rope_type": "default"},
        bos_token_id=IDS["<|begin_of_text|>"], eos_token_id=IDS["<|eot|>"], tie_word_embeddings=False,
    ) | dict(text)  # fmt: skip
    vision = dict(
        hidden_size=1536, intermediate_size=8960, num_attention_heads=16, num_hidden_layers=vision_blocks,
        patch_size=14, patch_temporal=2, merge_size=2, pos_emb_height=32, pos_emb_width=32, hidden_act="gelu",
        layer_norm_eps=1e-5, rope_parameters={"rope_theta": 10000.0, "rope_type": "default"},
    ) | dict(vision)  # fmt: skip
    return dict(
        model_type="muse_glimmer", architectures=["MuseGlimmerForConditionalGeneration"], text_config=text,
        vision_config=vision, image_token_id=IDS["<|patch|>"], video_token_id=IDS["<|video|>"],
        out_hidden_size=vision["hidden_size"] * vision["merge_size"] ** 2, projector_hidden_size=adapter_width,
        projector_hidden_act="gelu",
    )  # fmt: skip


def small_config(blocks=5, **text):
    return config(blocks, 3, SMALL_TEXT | {"max_position_embeddings": 4096} | text, SMALL_VISION, adapter_width=48)


def full_size_config():
    """The 30B release's shapes, block counts and vocabulary."""
    return config(52, 50, {"vocab_size": 202_048})


def write_checkpoint(folder, settings, nvfp4=True, sparse=False):
    """With `sparse`, the weights are a hole in the file: real headers and lengths that take no disk."""
    write_small_files(folder, settings)
    model = read_config(ConfigReader(settings, "config"))
    decoder = Decoder(model.text)
    tensors = {decoder.embedding_name: Stored(torch.bfloat16, (model.text.vocabulary, model.text.width))}
    for units, format in (
        (decoder.block_units(), NVFP4() if nvfp4 else Dense()),
        ([decoder.head_unit(), *GlimmerTower(model.vision).units()], Dense()),
    ):
        for unit in units:
            tensors |= {unit.prefix + name: Stored(torch.bfloat16, shape) for name, shape in unit.tensors.items()}
            for module, shape in unit.matrices.items():
                tensors |= {f"{unit.prefix}{module}.{part}": stored for part, stored in format.storage(*shape).items()}
    write_safetensors(folder / "model.safetensors", tensors, sparse)
    return folder


def write_drafter(folder, settings, layers, taps, sparse=False, **changes):
    """A random DFlash drafter for a model of these settings. It is all but always wrong."""
    shared = ("hidden_size", "intermediate_size", "num_attention_heads", "head_dim", "sliding_window", "rms_norm_eps")
    drafter = {key: settings["text_config"][key] for key in (*shared, "rope_parameters")}
    drafter |= dict(model_type="muse_glimmer_assistant", num_hidden_layers=layers, target_layer_ids=taps, block_size=16)
    drafter |= dict(num_key_value_heads=drafter["num_attention_heads"] // 4, mask_token_id=300) | changes
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(drafter))
    units = drafter_units(read_drafter_config(ConfigReader(drafter, ""), read_config(ConfigReader(settings, "")).text))
    shapes = {unit.prefix + name: shape for unit in units for name, shape in unit.tensors.items()}
    shapes |= {f"{unit.prefix}{name}.weight": shape for unit in units for name, shape in unit.matrices.items()}
    tensors = {name: Stored(torch.bfloat16, shape) for name, shape in shapes.items()}
    write_safetensors(folder / "model.safetensors", tensors, sparse)
    return folder


def write_small_files(folder, settings):
    """All but the weights, with a tokenizer that has one token for each byte."""
    folder.mkdir(parents=True, exist_ok=True)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    bos = SPECIAL[0]  # like the real tokenizer, this one adds a BOS unless told not to
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, IDS[bos])])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    vision = settings["vision_config"]
    images = dict(patch_size=vision["patch_size"], merge_size=vision["merge_size"], max_image_tokens=4096)
    images |= dict(temporal_patch_size=vision["patch_temporal"], image_processor_type="MuseGlimmerImageProcessor")
    files = {
        "config.json": settings,
        "generation_config.json": {"eos_token_id": [IDS["<|eot|>"]]},
        "tokenizer_config.json": {"bos_token": bos, "eos_token": "<|eot|>", "tokenizer_class": "TokenizersBackend"},
        "processor_config.json": {
            "processor_class": "MuseGlimmerProcessor",
            "image_processor": images,
            "video_processor": {"video_processor_type": "MuseGlimmerVideoProcessor"},
        },
    }
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))


def write_safetensors(path, tensors, sparse):
    (start, offsets), generator = header(tensors), torch.Generator().manual_seed(0)
    with path.open("wb") as file:
        file.write(start)
        file.truncate(len(start) + sum(stored.nbytes for stored in tensors.values()))
        for name, (dtype, shape) in {} if sparse else tensors.items():
            file.seek(offsets[name])
            for first in range(0, prod(shape), 1 << 24):
                values = random_values(name, shape, min(1 << 24, prod(shape) - first), generator)
                file.write(values.to(dtype).view(torch.uint8).numpy().data)


def random_values(name, shape, count, generator):
    """Scaled so that activations stay near 1 through any number of blocks."""
    if name.endswith("weight_packed"):
        return (
            torch.empty(-(-count // 8), dtype=torch.int64)
            .random_(-(2**63), None, generator=generator)
            .view(torch.uint8)[:count]
        )
    if name.endswith("weight_scale"):  # 3 is the root mean square of a random code
        return (0.5 + torch.rand(count, generator=generator)) * 1000 / (3 * (16 * shape[1]) ** 0.5)
    if name.endswith("weight_global_scale"):
        return 900 + 200 * torch.rand(count, generator=generator)
    values = torch.randn(count, generator=generator)
    if len(shape) > 1:
        return values * shape[1] ** -0.5 * (8 if name == "lm_head.weight" else 1)
    return 0.2 * values + (name.endswith("weight") and not name.endswith("_layernorm.weight"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--small", action="store_true", help="a toy of 0.3 MB")
    arguments = parser.parse_args()
    write_checkpoint(arguments.folder, small_config() if arguments.small else config(9, 8))
