"""Rows as JSON Lines."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import TextIO

from cli.batch.rows import MAX_LINE_CHARACTERS, PROMPT_ID, Row, SavedRow, UnreadableOutputError, encodable

ROW_START = '{"file": "'
# JSON allows these in a string as they are, but some readers split lines at them.
LINE_SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class JsonlFormat:
    def __init__(self, has_schema: bool) -> None:
        self._has_schema = has_schema
        self.needs_repair = False  # whether the file that was last read ends in a part of a row

    def read(self, file: TextIO) -> Iterator[SavedRow]:
        self.needs_repair = False
        has_rows = False
        lines = iter(partial(file.readline, MAX_LINE_CHARACTERS), "")
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                fields = json.loads(line)
            except (ValueError, RecursionError):
                is_last = not line.endswith(("\n", "\r")) and len(line) < MAX_LINE_CHARACTERS
                starts_as_row = ROW_START.startswith(line[: len(ROW_START)])
                if is_last and (has_rows or starts_as_row):
                    self.needs_repair = True
                    return
                raise UnreadableOutputError(f"line {number:,} is not JSON") from None
            match fields:
                case {"file": str(name), "error": error, "prompt_id": str(prompt_id)} if PROMPT_ID.fullmatch(prompt_id):
                    line.encode()  # This raises if a byte was not UTF-8.
                    has_rows = True
                    yield SavedRow(name, prompt_id, error is not None, line.strip())
                case _:
                    raise UnreadableOutputError(f"line {number:,} lacks a batch's file, error and prompt_id")

    def header(self) -> bytes:
        return b""

    def encode(self, row: Row) -> bytes:
        fields = asdict(row)
        fields["prompt_id"] = fields.pop("prompt_id")  # last, as it is of the least interest
        if not self._has_schema:
            del fields["data"]
        line = json.dumps(fields, ensure_ascii=False).translate(LINE_SEPARATORS)
        return f"{encodable(line)}\n".encode()

    def encode_saved(self, row: SavedRow) -> bytes:
        return f"{row.record}\n".encode()
