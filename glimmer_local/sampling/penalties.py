"""Repetition, frequency and presence penalties: the first as transformers defines it, and the others as OpenAI does.

They bear only on the text of reasoning and answers. Special tokens, stop tokens, headers and tool calls are never
penalized, so a penalty cannot keep a reply from ending, misaddress a message or break a call.
"""

from collections import Counter
from collections.abc import Iterable, Set

import torch
from torch import Tensor

from glimmer_local.options import RequestOptions
from glimmer_local.prompt.control_tokens import MESSAGE, SELF, START, USER
from glimmer_local.prompt.tokenizer import Tokenizer
from glimmer_local.reply.headers import find_recipient
from glimmer_local.reply.splitter import Channel

# For each token of the vocabulary: a flag, a float32 offset, and the float32 copy of a row that is sampled from.
# The other copies are gone before the sampler allocates, and are smaller than what it takes.
PENALTY_BYTES_PER_LOGIT = 1 + 4 + 4


class Penalties:
    """Those of one reply. Pass each step's logits through `apply`, and then tell `drawn` of the token."""

    def __init__(
        self, options: RequestOptions, prompt_ids: list[int], tokenizer: Tokenizer, stop_ids: Set[int], logits: Tensor
    ) -> None:
        """`logits`, [vocabulary], gives the shape and the device."""
        self._options = options
        self._tokenizer = tokenizer
        self._counts: Counter[int] = Counter()  # of the reply's tokens
        self._offsets = torch.zeros_like(logits)  # what frequency and presence take from each logit
        self._is_used = torch.zeros_like(logits, dtype=torch.bool)  # by the prompt or the reply
        self._is_used[list(_text_ids(prompt_ids, tokenizer) - stop_ids)] = True
        self._header = b""  # the part of the current header that has been drawn
        self._recipient = USER
        self._in_text = tokenizer.id_of(MESSAGE) is None  # Otherwise the prompt ends inside a header.

    def apply(self, logits: Tensor) -> Tensor:
        """Returns the penalized logits, [vocabulary]. The model's own are left as they are."""
        if not self._in_text:
            return logits
        repetition = self._options.repetition_penalty
        if repetition != 1:
            scaled = torch.where(logits < 0, logits * repetition, logits / repetition)
            logits = torch.where(self._is_used, scaled, logits)
        return logits - self._offsets

    def drawn(self, token: int, channel: Channel) -> None:
        """`channel` is the splitter's, once it has been fed the token."""
        is_special = token in self._tokenizer.special_ids
        if channel == "header":
            self._header += b"" if is_special else self._tokenizer.bytes_of(token)
        elif self._header:
            self._recipient = find_recipient(self._header.decode(errors="replace"))
            self._header = b""
        # The splitter knows of a call only after its opening tag, so the recipient is needed too.
        self._in_text = channel in ("reasoning", "content") and self._recipient in (SELF, USER)
        if self._in_text and not is_special:
            self._count(token)

    def _count(self, token: int) -> None:
        self._counts[token] += 1
        self._is_used[token] = True
        self._offsets[token] = self._counts[token] * self._options.frequency_penalty + self._options.presence_penalty


def _text_ids(prompt_ids: Iterable[int], tokenizer: Tokenizer) -> set[int]:
    """The prompt's ordinary tokens, without those that it has only in headers."""
    start_id = tokenizer.id_of(START)
    message_id = tokenizer.id_of(MESSAGE)
    text_ids = set()
    in_header = False
    for token in prompt_ids:
        if token in (start_id, message_id):
            in_header = token == start_id
        elif not in_header:
            text_ids.add(token)
    return text_ids - tokenizer.special_ids
