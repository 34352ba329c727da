"""JSON that is read and written a chunk at a time, so that no string in it need ever be in memory whole.

Streaming libraries such as ijson still build each string whole, and here one string can be nearly all of the file.
Only the nesting is parsed here. The standard library decodes the numbers and the strings' escapes.
"""

import io
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

CHUNK_CHARACTERS = 1 << 16
MAX_DEPTH = 32
MAX_SCALAR_CHARACTERS = 64
ESCAPE_CHARACTERS = len(r"\u0000")
# What is charged for the objects that are built. One emoji makes Python keep a whole string at 4 bytes a character.
CHARACTER_BYTES = 4
VALUE_BYTES = 128  # an empty dictionary or string, with its entry in whatever holds it

WHITESPACE = re.compile(r"[ \t\r\n]*")
SCALAR = re.compile(r"[-+.\w]*")
WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]+|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])*')  # of a string, up to any cut escape

Pieces = Iterator[str]  # of one string


class JsonReader:
    """Malformed JSON raises ValueError.

    `charge` is told of memory before it is kept, and raises to end the reading. A string under one of the keys of
    `diverted` is not kept: its pieces go to that key's function, whose result takes its place.
    """

    def __init__(
        self,
        file: io.BufferedReader,
        charge: Callable[[int], None],
        diverted: Mapping[str, Callable[[Pieces], object]],
        max_characters: int,
    ) -> None:
        encoding = json.detect_encoding(file.peek(4)[:4])
        self._stream = io.TextIOWrapper(file, encoding, errors="surrogatepass", newline="")
        self._charge = charge
        self._diverted = diverted
        self._max_characters = max_characters
        self._buffer = ""
        self._position = 0  # in the buffer
        self._dropped = 0  # how many characters came before the buffer

    def read(self) -> Any:
        """Reads the whole document, and closes the file."""
        with self._stream:
            value = self._read_value(depth=0)
            if self._peek():
                raise self._syntax_error("the end of the file")
        return value

    def _read_value(self, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        self._charge(VALUE_BYTES)
        match self._peek():
            case "{":
                return dict(self._read_member(depth + 1) for _ in self._each_item("{", "}"))
            case "[":
                return [self._read_value(depth + 1) for _ in self._each_item("[", "]")]
            case '"':
                return self._read_string()
        return self._read_scalar()

    def _read_member(self, depth: int) -> tuple[str, Any]:
        self._charge(VALUE_BYTES)
        key = self._read_string()
        self._expect(":")
        if key in self._diverted and self._peek() == '"':
            return key, self._diverted[key](self._string_pieces())
        return key, self._read_value(depth)

    def _each_item(self, opening: str, closing: str) -> Iterator[None]:
        """Stops before each item of an object or a list, for the caller to read it."""
        self._expect(opening)
        if self._peek() != closing:
            yield
            while self._peek() == ",":
                self._position += 1
                yield
        self._expect(closing)

    def _read_scalar(self) -> Any:
        self._fill(MAX_SCALAR_CHARACTERS + 1)
        word = SCALAR.match(self._buffer, self._position)
        assert word  # It may be empty.
        if len(word[0]) > MAX_SCALAR_CHARACTERS:
            raise ValueError(f"it has a number or a bare word of over {MAX_SCALAR_CHARACTERS} characters")
        try:
            value = json.loads(word[0])
        except json.JSONDecodeError:
            raise self._syntax_error("a value") from None
        self._position = word.end()
        return value

    def _read_string(self) -> str:
        pieces = []
        for piece in self._string_pieces():
            self._charge(CHARACTER_BYTES * len(piece))
            pieces.append(piece)
        return "".join(pieces)

    def _string_pieces(self) -> Pieces:
        self._expect('"')
        while True:
            self._fill(3 * ESCAPE_CHARACTERS)  # a surrogate pair, and enough to see what follows it
            run = WHOLE_CHARACTERS.match(self._buffer, self._position)
            assert run  # It may be empty.
            written = run[0]
            is_last = self._buffer.startswith('"', run.end())
            if not written and not is_last:
                raise self._syntax_error("a character or a closing quote")
            try:
                piece: str = json.loads(f'"{written}"')
            except json.JSONDecodeError as error:
                self._position += error.pos - 1
                raise self._syntax_error("a character that a string may hold") from None
            self._position = run.end()
            if is_last:
                self._position += 1
                yield piece
                return
            ends_in_escape = not written.endswith(piece[-1])
            if len(piece) > 1 and ends_in_escape and "\ud800" <= piece[-1] <= "\udbff":
                # The other half of the pair may be in the next chunk, and they must be decoded together.
                self._position -= ESCAPE_CHARACTERS
                piece = piece[:-1]
            yield piece

    def _peek(self) -> str:
        """Skips whitespace, and returns the next character. At the end of the file it is empty."""
        while True:
            self._fill(1)
            if self._position == len(self._buffer):
                return ""
            spaces = WHITESPACE.match(self._buffer, self._position)
            assert spaces  # It may be empty.
            self._position = spaces.end()
            if self._position < len(self._buffer):
                return self._buffer[self._position]

    def _expect(self, character: str) -> None:
        if self._peek() != character:
            raise self._syntax_error(repr(character))
        self._position += 1

    def _fill(self, count: int) -> None:
        """Has `count` characters ahead in the buffer, unless the file ends first."""
        while len(self._buffer) - self._position < count:
            chunk = self._stream.read(CHUNK_CHARACTERS)
            if not chunk:
                return
            self._dropped += self._position
            self._buffer = self._buffer[self._position :] + chunk
            self._position = 0
            if self._dropped + len(self._buffer) > self._max_characters:
                raise ValueError(f"it is over {self._max_characters // 10**6} MB")

    def _syntax_error(self, expected: str) -> ValueError:
        if self._position >= len(self._buffer):
            return ValueError("it ends too soon")
        return ValueError(f"it is not JSON: character {self._dropped + self._position + 1:,} should be {expected}")


def encode_json(value: object, indent: str = "\n") -> Iterator[str]:
    """What `json.dumps(value, indent=1)` gives, in pieces. An iterator stands for the string that its pieces make."""
    inner = indent + " "
    if isinstance(value, str):
        starts = range(0, len(value), CHUNK_CHARACTERS)
        yield from encode_json(value[start : start + CHUNK_CHARACTERS] for start in starts)
    elif isinstance(value, Iterator):
        yield '"'
        for piece in value:
            yield json.dumps(piece)[1:-1]
        yield '"'
    elif isinstance(value, Mapping) and value:
        for number, (key, member) in enumerate(value.items()):
            yield f"{',' if number else '{'}{inner}{json.dumps(key)}: "
            yield from encode_json(member, inner)
        yield indent + "}"
    elif isinstance(value, list) and value:
        for number, item in enumerate(value):
            yield f"{',' if number else '['}{inner}"
            yield from encode_json(item, inner)
        yield indent + "]"
    else:
        yield json.dumps(value)
