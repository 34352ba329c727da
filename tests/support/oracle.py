"""Checkpoints written by transformers and compressed-tensors, and what transformers makes of them."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks import synthetic
from tests.support.checkpoints.writers import WRITERS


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


def write_random_glimmer(folder, settings, format="bf16"):
    """Every norm and bias is off its neutral value, and each matrix has its own scale. Saved in several shards."""
    torch.manual_seed(0)
    model = transformers.MuseGlimmerForConditionalGeneration(transformers.MuseGlimmerConfig(**copy.deepcopy(settings)))
    generator = torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():
        values = synthetic.random_values(name, parameter.shape, parameter.numel(), generator).view(parameter.shape)
        size = 5 if "position_embedding" in name else 0.7 + 0.6 * torch.rand(1, generator=generator)
        parameter.data = (values * size).bfloat16().float()
    stored = copy.deepcopy(model).bfloat16()
    synthetic.write_small_files(folder, settings)
    stored.generation_config.eos_token_id = synthetic.IDS["<|eot|>"]
    WRITERS[format](folder, stored, model)
    return Oracle(model.eval(), transformers.AutoProcessor.from_pretrained(folder))


def pretrained(repository, vision):
    kind = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    processor = transformers.AutoProcessor if vision else transformers.AutoTokenizer
    return Oracle(kind.from_pretrained(repository, dtype=torch.float32).eval(), processor.from_pretrained(repository))


def noise_image(path, width, height):
    Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), dtype=np.uint8)).save(path)
    return path
