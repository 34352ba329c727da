"""Checkpoints written by transformers and compressed-tensors, and what transformers makes of them."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from PIL import Image

from benchmarks import synthetic


@dataclass
class Oracle:
    model: torch.nn.Module  # in float32
    processor: object

    def inputs(self, text, images=(), **options):
        parts = [{"type": "image", "image": Image.open(path)} for path in images]
        content = [*parts, {"type": "text", "text": text}] if hasattr(self.processor, "image_processor") else text
        return self.processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            **options,
        )

    def error(self, inputs, reply):
        """The largest difference in any log probability that a `chat --json` reply lists, on the reply's own path."""
        assert reply["prompt_token_ids"] == inputs["input_ids"][0].tolist()
        with torch.no_grad():  # in two passes, since a random model may well generate the image placeholder
            prompt = self.model(**inputs, logits_to_keep=1, use_cache=True)
            logits = prompt.logits[0]
            if generated := reply["token_ids"][:-1]:
                embedded = self.model.get_input_embeddings()(torch.tensor([generated]))
                rest = self.model(inputs_embeds=embedded, cache=prompt.cache)
                logits = torch.cat([logits, rest.logits[0]])
        steps = zip(logits.log_softmax(-1), reply["logprobs"], strict=True)
        return max(abs(float(expected[token]) - value) for expected, listed in steps for token, value in listed)


def write_random_glimmer(folder, settings, nvfp4):
    """Every norm and bias is off its neutral value, and each matrix has its own scale. Saved in several shards."""
    torch.manual_seed(0)
    model = transformers.MuseGlimmerForConditionalGeneration(transformers.MuseGlimmerConfig(**copy.deepcopy(settings)))
    generator = torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():
        values = synthetic.random_values(name, parameter.shape, parameter.numel(), generator).view(parameter.shape)
        size = 5 if "position_embedding" in name else 0.7 + 0.6 * torch.rand(1, generator=generator)
        parameter.data = (values * size).bfloat16().float()
    stored = copy.deepcopy(model).bfloat16()
    compressor = _compress(stored, model) if nvfp4 else None
    synthetic.write_small_files(folder, settings)
    stored.generation_config.eos_token_id = synthetic.IDS["<|eot|>"]
    stored.save_pretrained(folder, max_shard_size="200KB")
    if compressor:
        compressor.update_config(folder)
    return Oracle(model.eval(), transformers.AutoProcessor.from_pretrained(folder))


def _compress(stored, reference):
    """Pack `stored` as RedHat's release is packed, and give `reference` the values that then remain."""
    scheme = preset_name_to_scheme("NVFP4", ["Linear"])
    apply_quantization_config(
        stored, QuantizationConfig(config_groups={"0": scheme}, ignore=["lm_head", "re:.*vision.*"])
    )
    modules = {name: module for name, module in stored.named_modules() if hasattr(module, "weight_scale")}
    for module in modules.values():
        groups = module.weight.data.float().unflatten(1, (-1, 16))
        divisor = generate_gparam(groups.min(), groups.max())
        module.weight_scale.data, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, divisor)
        module.weight_global_scale.data, module.input_global_scale.data = divisor, torch.ones(1)
    compressor = ModelCompressor.from_pretrained_model(stored)
    compressor.compress_model(stored)
    for name, module in modules.items():
        weight = reference.get_submodule(name).weight
        weight.data = dequantize(
            unpack_fp4_from_uint8(module.weight_packed, *weight.shape, dtype=torch.float32),
            module.weight_scale.float(),
            args=scheme.weights,
            global_scale=module.weight_global_scale,
            dtype=torch.float32,
        )
    return compressor


def pretrained(repository, vision):
    kind = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    processor = transformers.AutoProcessor if vision else transformers.AutoTokenizer
    return Oracle(kind.from_pretrained(repository, dtype=torch.float32).eval(), processor.from_pretrained(repository))


def noise_image(path, width, height):
    Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), dtype=np.uint8)).save(path)
    return path
