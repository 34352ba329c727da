"""What a choice of cache, weights and head costs on a text: perplexity, and KL divergence from the exact run.

The two runs take turns, so each has the whole budget. The exact one's distributions wait on disk in 16 bits.
"""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from glimmer_local.checkpoint.locate import open_checkpoint
from glimmer_local.engine.load import load_path
from glimmer_local.errors import DoesNotFitError, GlimmerError, InputError
from glimmer_local.events import Progress
from glimmer_local.files import cache_folder
from glimmer_local.model.config import read_config
from glimmer_local.options import LoadOptions
from glimmer_local.prompt.tokenizer import Tokenizer
from glimmer_local.units import format_bytes, parse_tokens

DEFAULT_TOKENS = 4096
STEPS_A_NAT = 1024  # int16 then spans 32 nats below the likeliest token, and its rounding adds 4e-8 to the KL


@dataclass(frozen=True)
class Evaluation:
    tokens: int  # all but the first are predicted
    perplexity: float
    kl_mean: float  # in nats
    top1_agreement: float
    exact_perplexity: float
    whole_text: bool

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def evaluate_path(
    path: Path, text: str, max_tokens: int | None, options: LoadOptions, report: Callable[[Progress], None]
) -> Evaluation:
    checkpoint = open_checkpoint(path, options)
    config = read_config(checkpoint.config).text
    context = config.max_context if options.context is None else parse_tokens(options.context, "--context")
    limit = max_tokens or min(DEFAULT_TOKENS, context)
    ids = Tokenizer(checkpoint.tokenizer, checkpoint.tokenizer_path).opening(text, min(limit, context + 1) + 1)
    ids, whole_text = ids[:limit], len(ids) <= limit
    if len(ids) > context:
        raise DoesNotFitError(f"--max-tokens is {limit:,}, and the context holds {context:,}. Lower it, or raise that.")
    if len(ids) < 2:
        raise InputError("The text must have two tokens or more.")
    options = replace(
        options, context=min(len(ids), config.max_context), text_only=True, draft="none", draft_depth="auto"
    )
    exact = replace(options, dtype="float32", kv_cache="exact", quantize="none", head="exact")

    def distributions(options: LoadOptions) -> Iterator[tuple[Tensor, int]]:
        with load_path(str(path), path, options, report) as model:
            for logits, token in zip(model.logits(ids[:-1], report), ids[1:], strict=True):
                yield logits.double().log_softmax(0), token

    exact_loss = loss = divergence = 0.0
    likeliest, agreed, predicted = [], 0, len(ids) - 1
    with tempfile.TemporaryFile(dir=_scratch(2 * config.vocabulary * predicted)) as file:
        try:
            with closing(distributions(exact)) as rows:  # type: ignore[type-var]
                for p, token in rows:
                    exact_loss -= float(p[token])
                    likeliest.append(int(p.argmax()))
                    file.write(((p - p.max()) * STEPS_A_NAT).round_().clamp_(min=-32767).short().numpy().data)
        except DoesNotFitError as error:
            raise DoesNotFitError(f"For the exact run to compare with: {error}") from error
        file.seek(0)
        stored = torch.empty(config.vocabulary, dtype=torch.int16)
        with closing(distributions(options)) as rows:  # type: ignore[type-var]
            for (q, token), best in zip(rows, likeliest, strict=True):
                file.readinto(stored.numpy().data)
                p = (stored.double() / STEPS_A_NAT).log_softmax(0)
                loss -= float(q[token])
                divergence += float(p.exp() @ (p - q))
                agreed += int(q.argmax()) == best
    perplexity, exact_perplexity = (math.exp(min(total / predicted, 700)) for total in (loss, exact_loss))
    return Evaluation(len(ids), perplexity, divergence / predicted, agreed / predicted, exact_perplexity, whole_text)


def _scratch(nbytes: int) -> Path:
    """Not the system's temporary folder, which is often in RAM."""
    folder, remedy = cache_folder(), "Set GLIMMER_CACHE to a folder with room, or lower --max-tokens."
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise GlimmerError(f"Cannot make {folder}: {error.strerror}. {remedy}") from error
    if nbytes > (free := shutil.disk_usage(folder).free):
        raise GlimmerError(f"This needs {format_bytes(nbytes)} in {folder}, which has {format_bytes(free)}. {remedy}")
    return folder
