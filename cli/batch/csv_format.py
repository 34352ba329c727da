"""Rows as CSV that a spreadsheet can open, and may have saved again with other delimiters, columns and order."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import TextIO

from cli.batch.cells import Cell, cell_of, path_cell, saved_cell, text_cell
from cli.batch.rows import MAX_LINE_CHARACTERS, PROMPT_ID, Row, SavedRow, UnreadableOutputError, encodable

OWN_COLUMNS = ("file", "content", "finish_reason", "error", "prompt_id")
NEEDED_COLUMNS = {"file", "error", "prompt_id"}
DELIMITERS = ",;\t"


class CsvFormat:
    """`prompt_id` is always written last, so a row that has all of it was not cut short."""

    def __init__(self, properties: Sequence[str]) -> None:
        self._property_of = _property_columns(properties)
        self._new_columns = [OWN_COLUMNS[0], *self._property_of, *OWN_COLUMNS[1:]]
        # These are of the file that was last read.
        self._columns = self._new_columns
        self._delimiter = ","
        self.needs_repair = False  # whether it ends in a part of a row

    def read(self, file: TextIO) -> Iterator[SavedRow]:
        self.needs_repair = False
        csv.field_size_limit(MAX_LINE_CHARACTERS)
        lines = _Lines(file)
        first_line = next((line for line in lines if line.strip()), None)
        if first_line is None:
            return
        self._delimiter = _find_delimiter(first_line)
        records = csv.reader(chain([first_line], lines), delimiter=self._delimiter, strict=True)
        header = None
        try:
            header = self._adopt_header(next(records))
            for cells in records:
                row = _saved_row(header, cells)
                is_short = row.prompt_id is None and len(cells) < len(header)
                if is_short and not lines.last.endswith(("\n", "\r")):
                    self.needs_repair = True
                elif any(cell.strip() for cell in cells):
                    if any(cells[len(header) :]):
                        raise UnreadableOutputError(f"line {records.line_num:,} has more cells than there are columns")
                    "".join(cells).encode()  # This raises if a byte was not UTF-8.
                    yield row
        except csv.Error as error:
            if header is None or not lines.has_ended:
                raise UnreadableOutputError(f"line {records.line_num:,} is not CSV ({error})") from None
            self.needs_repair = True  # The file ends inside a quoted cell.

    def header(self) -> bytes:
        """Without the byte order mark, Excel assumes a legacy code page."""
        # A reader that takes the mark for text would take a quote that follows it for text too.
        line = re.sub(rb'^"(\w+)"(?!")', rb"\1", self._line(self._columns))
        return codecs.BOM_UTF8 + line

    def encode(self, row: Row) -> bytes:
        data = row.data if isinstance(row.data, dict) else {}
        cells = {column: cell_of(data.get(name)) for column, name in self._property_of.items()}
        cells |= {column: cell_of(getattr(row, column)) for column in OWN_COLUMNS}
        cells["file"] = path_cell(row.file)
        return self._line(cells.get(column, "") for column in self._columns)

    def encode_saved(self, row: SavedRow) -> bytes:
        *cells, prompt_id = map(saved_cell, row.record)
        added = [""] * (len(self._columns) - len(row.record))
        return self._line([*cells, *added, prompt_id])

    def _adopt_header(self, cells: list[str]) -> list[str]:
        """The user's columns and their order are kept. Any of ours that was deleted comes back."""
        "".join(cells).encode()  # as for a row
        header = [text_cell(cell.strip()) for cell in cells]
        recapitalized = {column.lower(): column for column in self._new_columns if column not in header}
        header = [recapitalized.get(heading.lower(), heading) for heading in header]
        if not set(header) >= NEEDED_COLUMNS:
            raise _no_header_error()
        self._columns = header + [column for column in self._new_columns if column not in header]
        self._columns.remove("prompt_id")
        self._columns.append("prompt_id")
        return header

    def _line(self, cells: Iterable[Cell]) -> bytes:
        """All text is quoted, since LibreOffice would also split a bare cell at a semicolon or a tab."""
        line = io.StringIO()
        csv.writer(line, delimiter=self._delimiter, quoting=csv.QUOTE_NONNUMERIC).writerow(cells)
        return encodable(line.getvalue()).encode()


class _Lines:
    """A file's lines. `csv.reader` does not tell how the file ended, and this does."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self.last = ""
        self.has_ended = False

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        line = self._file.readline(MAX_LINE_CHARACTERS)
        if not line:
            self.has_ended = True
            raise StopIteration
        self.last = line
        return line


def _property_columns(properties: Sequence[str]) -> dict[str, str]:
    """Each property by its column's heading. One whose name is taken, such as `error`, becomes `data.error`."""
    columns: dict[str, str] = {}
    for name in properties:
        heading = " ".join(encodable(name).split())
        while not heading or heading.lower() in OWN_COLUMNS or text_cell(heading) in columns:
            heading = f"data.{heading}"
        columns[text_cell(heading)] = name
    return columns


def _find_delimiter(first_line: str) -> str:
    for delimiter in DELIMITERS:
        headings = next(csv.reader([first_line], delimiter=delimiter))
        if {heading.strip().lower() for heading in headings} >= NEEDED_COLUMNS:
            return delimiter
    raise _no_header_error()


def _no_header_error() -> UnreadableOutputError:
    return UnreadableOutputError("its first line lacks a batch's columns file, error and prompt_id")


def _saved_row(header: list[str], cells: list[str]) -> SavedRow:
    """Its record is its cells in the order of the header, except that `prompt_id` comes last."""
    record = cells[: len(header)] + [""] * (len(header) - len(cells))
    name = record[header.index("file")]
    error = record[header.index("error")]
    record.append(record.pop(header.index("prompt_id")))
    prompt_id = record[-1].strip()
    return SavedRow(name, prompt_id if PROMPT_ID.fullmatch(prompt_id) else None, bool(error.strip()), record)
