"""Which files are left to do. The list is in a temporary database, so memory does not grow with it."""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cli.batch.names import file_key, row_name
from cli.batch.output import Output
from cli.batch.rows import SavedRow
from cli.batch.walk import Found
from glimmer_local import InputError


class Job(NamedTuple):
    path: Path
    name: str  # as its row has it


@dataclass
class Earlier:
    """Counts of the rows that were already in the output."""

    answered: int = 0
    failed: int = 0  # of files that this run leaves alone
    dropped: int = 0


class Worklist:
    def __init__(self, output: Output, prompt_id: str) -> None:
        self.earlier = Earlier()
        self._output = output
        self._folder = output.path.parent
        self._prompt_id = prompt_id
        self._database = sqlite3.connect("")  # With no name, it spills to a file that not even a kill leaves behind.
        self._database.execute("CREATE TABLE inputs (key TEXT UNIQUE, path BLOB, name TEXT)")
        self._database.execute("CREATE TABLE answered (key TEXT PRIMARY KEY) WITHOUT ROWID")

    def close(self) -> None:
        self._database.close()

    def add(self, files: Iterable[Found], own_files: Mapping[str, str | None]) -> None:
        """Each file is listed once. `own_files` are the command's, by their flags, and are never inputs."""
        own_keys = {self._key_of(Path(name).expanduser()): flag for flag, name in own_files.items() if name}
        for path, is_named in files:
            name = row_name(path, self._folder)
            key = file_key(name, self._folder)
            if key not in own_keys:
                self._database.execute("INSERT OR IGNORE INTO inputs VALUES (?, ?, ?)", (key, os.fsencode(path), name))
            elif is_named and own_keys[key] == "--memory-profile":  # The others may come from a shell's `*`.
                raise InputError(f"--memory-profile would overwrite {path}. Give another name.")
        if self._database.execute("SELECT 1 FROM inputs").fetchone() is None:
            raise InputError("The inputs hold no files to ask about. A hidden file is read only if it is named.")

    def kept_rows(self) -> Iterator[SavedRow]:
        """Reads the output, and notes what it answers. It yields every row but repeats and failures that are past."""
        self.earlier = Earlier()
        self._database.execute("DELETE FROM answered")
        for row in self._output.saved_rows():
            key = file_key(row.file, self._folder)
            if row.prompt_id and not row.failed:
                self._require_same_prompt(row)
                is_kept = self._database.execute("INSERT OR IGNORE INTO answered VALUES (?)", [key]).rowcount > 0
                self.earlier.answered += is_kept
            elif row.prompt_id:
                is_kept = not self._is_input(key) and os.path.isfile(self._folder / row.file)  # noqa: PTH113
                self.earlier.failed += is_kept
            else:
                is_kept = not self._is_input(key)
            if is_kept:
                yield row
            else:
                self.earlier.dropped += 1

    def survey(self) -> None:
        """Notes what the output answers, and changes nothing."""
        for _ in self.kept_rows():
            pass

    def pending(self) -> Iterator[Job]:
        query = "SELECT path, name FROM inputs WHERE key NOT IN answered ORDER BY rowid"
        for path, name in self._database.execute(query):
            yield Job(Path(os.fsdecode(path)), name)

    def count_pending(self) -> int:
        count: int = self._database.execute("SELECT count(*) FROM inputs WHERE key NOT IN answered").fetchone()[0]
        return count

    def _key_of(self, path: Path) -> str:
        return file_key(row_name(path, self._folder), self._folder)

    def _is_input(self, key: str) -> bool:
        return self._database.execute("SELECT 1 FROM inputs WHERE key = ?", [key]).fetchone() is not None

    def _require_same_prompt(self, row: SavedRow) -> None:
        if row.prompt_id != self._prompt_id:
            raise InputError(
                f"{self._output.name} holds answers to another --prompt, --system, --schema or --pages. "
                "Give the same ones to continue it, or another --out to start afresh."
            )
