"""The checkpoint's tokenizer, with a way to keep users' text from becoming control tokens.

The tokenizer finds special tokens in the raw text and normalizes the rest afterwards. So `as_text` breaks up any
look-alike with a mark, and a normalizer takes the mark out again: `<|eot|>` in a message is encoded as those seven
characters, and all other text exactly as it would have been.
"""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import tokenizers
from tokenizers import normalizers
from tokenizers.decoders import ByteLevel, DecodeStream

from glimmer_local.errors import CheckpointError, GlimmerError, InputError

MARK = "\ufdd0"  # a Unicode noncharacter

# Memory for each entry of the vocabulary. Measured on Muse Glimmer's 202,048: 64 MiB kept, and 371 MiB while parsing.
KEPT_BYTES = 350
PARSING_BYTES = 1700
# The library keeps several records for each byte of text. Measured: 100 bytes for each character of English.
ENCODING_BYTES_PER_CHARACTER = 128

COUNTING_CHUNK_CHARACTERS = 1 << 15  # what `rough_count` encodes at a time, which takes 4 MiB
# The first guess that `opening` makes at how much text it needs. English has about four characters a token.
GUESSED_CHARACTERS_PER_TOKEN = 5
GUESSED_EXTRA_CHARACTERS = 1000
UNSETTLED_TOKENS = 64  # cutting a text may change its last tokens, so this many are not trusted

# A byte-level vocabulary writes the bytes that are not visible in Latin-1 as the characters from U+0100 on. They are
# the controls and the space, the range from DEL to the no-break space, and the soft hyphen.
INVISIBLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
BYTE_OF_CHARACTER = dict(enumerate(INVISIBLE_BYTES, start=0x100))
# A SentencePiece vocabulary writes a lone byte and a space in these ways.
BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
METASPACE = "\u2581"


def encoding_bytes(characters: int) -> int:
    """The memory that it takes to encode a text of this length."""
    return ENCODING_BYTES_PER_CHARACTER * characters


class Tokenizer:
    def __init__(self, read_json: Callable[[], str], path: Path) -> None:
        self._inner = _parse(read_json, path)
        self._inner.no_truncation()
        self._inner.no_padding()
        self._byte_level = isinstance(self._inner.decoder, ByteLevel)
        added_tokens = self._inner.get_added_tokens_decoder()
        special_tokens = {token_id: token for token_id, token in added_tokens.items() if token.special}
        self.special_ids = frozenset(special_tokens)
        self._needs_mark = _install_unmarking(self._inner, list(special_tokens.values()))

    def as_text(self, text: str) -> str:
        """Escapes a text, so that `encode` finds no special token in it."""
        return self._needs_mark.sub(rf"\g<0>{MARK}", text)

    def encode(self, text: str, bos: bool = False) -> list[int]:
        """No BOS is added by default, because a chat template has already written one."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError("The prompt holds bytes that are not valid UTF-8. Convert it to UTF-8.") from error
        token_ids: list[int] = self._inner.encode_batch_fast([text], add_special_tokens=bos)[0].ids
        return token_ids

    def opening(self, text: str, count: int) -> list[int]:
        """The first `count` tokens of a plain document, with a BOS if the model has one. The rest is not tokenized."""
        end = GUESSED_CHARACTERS_PER_TOKEN * count + GUESSED_EXTRA_CHARACTERS
        while True:
            token_ids = self.encode(self.as_text(text[:end]), bos=True)
            if len(token_ids) >= count + UNSETTLED_TOKENS or end >= len(text):
                return token_ids[:count]
            end *= 2

    def rough_count(self, text: str, enough: int) -> int:
        """About how many tokens a long text has, counted in little memory. It is 0 for a text of one chunk or less.

        Once the count is far past `enough`, the rest of the text is extrapolated.
        """
        if len(text) <= COUNTING_CHUNK_CHARACTERS:
            return 0
        far_past = 2 * enough + COUNTING_CHUNK_CHARACTERS
        tokens = 0
        characters = 0
        while characters < len(text) and tokens <= far_past:
            chunk = text[characters : characters + COUNTING_CHUNK_CHARACTERS]
            tokens += len(self.encode(chunk))
            characters += len(chunk)
        return tokens * len(text) // characters

    def id_of(self, token: str) -> int | None:
        token_id: int | None = self._inner.token_to_id(token)
        return token_id

    def bytes_of(self, token_id: int) -> bytes:
        """A token's bytes, which may be only a part of a character. An id that the vocabulary does not use has none."""
        token: str = self._inner.id_to_token(token_id) or ""
        if self._byte_level:
            with suppress(UnicodeEncodeError):  # an added token is stored as plain text
                return token.translate(BYTE_OF_CHARACTER).encode("latin-1")
        elif fallback := BYTE_FALLBACK.fullmatch(token):
            return bytes.fromhex(fallback[1])
        return token.replace(METASPACE, " ").encode()

    def decoder(self) -> Callable[[int], str]:
        """A function from each next token to the text that it completes; a character may take several tokens."""
        stream = DecodeStream(skip_special_tokens=False)
        return lambda token_id: stream.step(self._inner, token_id) or ""


def _parse(read_json: Callable[[], str], path: Path) -> tokenizers.Tokenizer:
    try:
        # Another thread has a heap of its own. In this thread's, tensors would settle in the holes that parsing leaves.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(lambda: tokenizers.Tokenizer.from_str(read_json())).result()
    except (GlimmerError, MemoryError):
        raise
    except Exception as error:  # the library raises plain Exception
        raise CheckpointError(f"Cannot read {path}: {error}. Download it again.") from error


def _install_unmarking(tokenizer: tokenizers.Tokenizer, special_tokens: list[tokenizers.AddedToken]) -> re.Pattern[str]:
    """Makes the tokenizer drop marks, and returns the pattern of the characters that a mark must follow."""
    # A token that is looked for after normalization would be found again once its mark is gone.
    raw_tokens = [
        tokenizers.AddedToken(token.content, normalized=False) for token in special_tokens if token.normalized
    ]
    tokenizer.add_special_tokens(raw_tokens)

    # Marking each first character, not each whole token, also covers a token that is split across two texts.
    first_characters = "".join(sorted({re.escape(token.content[0]) for token in special_tokens})) or "<"
    steps = [normalizers.Replace(tokenizers.Regex(f"(?<=[{first_characters}]){MARK}"), "")]
    if tokenizer.normalizer:
        steps.append(tokenizer.normalizer)
    tokenizer.normalizer = normalizers.Sequence(steps)
    return re.compile(f"[{first_characters}]")
