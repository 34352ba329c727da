"""What others have published of the real weights' greedy output, in bf16. The ids were encoded again from their text.

The sentence and its logits are from transformers' tests of the model, and the capital and the norm's first weights from
mjsabby/muse-glimmer-intel-serve. None has been reproduced with glimmer, so the tolerance for 4 bits is a guess.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

import torch

from glimmer_local.checkpoint.source import Checkpoint
from glimmer_local.engine.generate import Prepared
from glimmer_local.engine.model import Model
from glimmer_local.events import Finished
from glimmer_local.options import RequestOptions
from glimmer_local.planning.model_spec import ModelSpec
from glimmer_local.prompt.builder import Prompt
from glimmer_local.tasks.doctor import REPORT, Check
from quantized.formats.dense import Dense


@dataclass(frozen=True)
class Published:
    final_norm: tuple[float, ...]  # its first weights, which tell the release from any other model
    question: tuple[int, ...]
    answer: int
    opening: tuple[int, ...]
    logits: tuple[float, ...]  # of the first ids, after the opening
    continuation: tuple[int, ...]


GLIMMER = Published(
    final_norm=(-3.34375, 3.625, -2.796875),
    question=(200000, 954, 7963, 323, 11698, 373),  # The capital of France is
    answer=13796,  # Paris
    opening=(200000, 954, 10810, 323, 4302, 373),  # The meaning of life is
    logits=(-9.625, -10.125, -10.375, -10.25, -9.125),
    continuation=(328, 1851, 913, 23529, 26, 589, 12048, 323, 4302, 373, 328, 5290, 536, 6851, 26),  # to find your gift
)
TOLERANCES = {"16-bit": 0.5, "packed": 1.5}  # two generations of GPU differ by 0.19 on the same weights
REMEDY = f"Download the model again, and try --dtype float32 --head exact. If it persists: {REPORT}"


def outputs(model: Model, checkpoint: Checkpoint, spec: ModelSpec) -> Iterator[Check]:
    known, norm = GLIMMER, checkpoint.index[spec.decoder.final_norm].read().float()
    if not torch.allclose(norm[: len(known.final_norm)], torch.tensor(known.final_norm), atol=0.02):
        yield Check("published outputs", "skipped", "these are not Muse Glimmer 30B's weights")
        return

    def continued(ids: tuple[int, ...], count: int) -> list[int]:
        request = Prepared(Prompt(list(ids), []), RequestOptions(max_tokens=count, temperature=0), {}, None)
        return next(event.reply.token_ids for event in model.run(request) if isinstance(event, Finished))

    def text(ids: list[int]) -> str:
        return repr(b"".join(map(model.token_bytes, ids)).decode(errors="replace"))

    answer = continued(known.question, 1)
    yield Check.of("published answer", answer == [known.answer], f"{text(answer)} for {text([known.answer])}", REMEDY)
    dense = all(isinstance(format, Dense) for block in spec.blocks for format in block.formats.values())
    *_, logits = model.logits(list(known.opening))
    error, most = (
        float((logits[: len(known.logits)] - torch.tensor(known.logits)).abs().max()),
        TOLERANCES["16-bit" if dense else "packed"],
    )
    yield Check.of("published logits", error <= most, f"within {error:.2f}, of {most} allowed", REMEDY)
    found = continued(known.opening, len(known.continuation))
    same = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(found, known.continuation, strict=False))))
    detail = f"{text(found)}: the first {same} of {len(known.continuation)} tokens are the same"
    if dense:
        yield Check.of("published text", same == len(known.continuation), detail, REMEDY)
    else:
        benign = "Packed weights may choose another likely word. If this is not fluent English, download them again."
        yield Check.of("published text", same == len(known.continuation), detail, benign, "warning")
