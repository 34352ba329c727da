"""The checkpoint's tokenizer, with a way to keep users' text from becoming control tokens.

The tokenizer finds special tokens in the raw text and normalizes the rest afterwards. So `as_text` breaks up any
look-alike with a mark, and a normalizer takes the mark out again: `<|eot|>` in a message is encoded as those seven
characters, and all other text exactly as it would have been.
"""

import re
from collections.abc import Callable
from pathlib import Path

import tokenizers
from tokenizers import normalizers
from tokenizers.decoders import DecodeStream

from glimmer_local.errors import CheckpointError, InputError

MARK = "\ufdd0"  # a Unicode noncharacter


class Tokenizer:
    def __init__(self, path: Path) -> None:
        try:
            self._inner = inner = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # the library raises plain Exception
            raise CheckpointError(f"Cannot read {path}: {error}. Download it again.") from error
        inner.no_truncation()
        inner.no_padding()
        special = {number: token for number, token in inner.get_added_tokens_decoder().items() if token.special}
        self.special_ids = frozenset(special)
        inner.add_special_tokens(
            [tokenizers.AddedToken(token.content, normalized=False) for token in special.values() if token.normalized]
        )
        # Marking each opening character, not each whole token, also covers one that is split across two parts.
        openers = "".join(sorted({re.escape(token.content[0]) for token in special.values()})) or "<"
        self._opener = re.compile(f"[{openers}]")
        unmark = normalizers.Replace(tokenizers.Regex(f"(?<=[{openers}]){MARK}"), "")
        inner.normalizer = normalizers.Sequence([unmark, *filter(None, [inner.normalizer])])

    def as_text(self, text: str) -> str:
        return self._opener.sub(rf"\g<0>{MARK}", text)

    def encode(self, text: str) -> list[int]:
        """Adds nothing. The chat template has written the BOS, and the tokenizer would add a second."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError("The prompt holds bytes that are not valid UTF-8. Convert it to UTF-8.") from error
        ids: list[int] = self._inner.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def id_of(self, token: str) -> int | None:
        number: int | None = self._inner.token_to_id(token)
        return number

    def decoder(self) -> Callable[[int], str]:
        """A function from each next token to the text that it completes; a character may take several tokens."""
        stream = DecodeStream(skip_special_tokens=False)
        return lambda token: stream.step(self._inner, token) or ""
