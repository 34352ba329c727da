"""The output file, which is the only record of what is done. It is replaced whole or appended to, and never edited."""

import codecs
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cli.batch.csv_format import CsvFormat
from cli.batch.jsonl_format import JsonlFormat
from cli.batch.rows import Row, SavedRow, UnreadableOutputError
from cli.batch.schema import top_level_properties
from glimmer_local import GlimmerError, InputError
from glimmer_local.files import writable, written_whole
from glimmer_local.options import Schema

LOCK_NAME_CHARACTERS = 60  # At four bytes each, with the dot and the suffix, they fit in a name of 255 bytes.


class Output:
    def __init__(self, name: str, schema: Schema | None) -> None:
        """Refuses a file that cannot be written or is not a batch's, and changes nothing."""
        self.name = name
        self._format = _choose_format(name, schema)
        with self._blaming_output(InputError):
            self.path = Path(os.path.realpath(writable(name, "--out")))
            if self.path.exists():
                if not self.path.is_file():
                    raise InputError(f"--out needs an ordinary file, which it can read again, and {name} is not one.")
                self.path.open("r+b").close()  # On Windows this fails while a spreadsheet has the file open.
        if not os.access(self.path.parent, os.W_OK):
            raise InputError(f"Cannot write in the folder of {name}. Choose one that you can write to, for --out.")
        next(self.saved_rows(), None)

    @property
    def needs_repair(self) -> bool:
        """Whether `saved_rows` last ended at a row that was cut short."""
        return self._format.needs_repair

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The lock is on a file beside the output, which is itself replaced. The system frees it if we are killed."""
        import filelock  # which imports asyncio

        lock = filelock.FileLock(self.path.with_name(f".{self.path.name[:LOCK_NAME_CHARACTERS]}.lock"))
        with ExitStack() as stack:
            with self._blaming_output(InputError):
                try:
                    stack.enter_context(lock.acquire(timeout=0))
                except filelock.Timeout:
                    message = f"Another batch is writing {self.name}. Wait for it to end, or give another --out."
                    raise InputError(message) from None
            yield

    def saved_rows(self) -> Iterator[SavedRow]:
        if not self.path.exists():
            return
        try:
            with self.path.open("rb") as raw:
                is_utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            # A kill may split a character, so bad bytes are a fault only in a whole row.
            encoding = "utf-16" if is_utf16 else "utf-8-sig"
            with self.path.open(encoding=encoding, errors="surrogateescape", newline="") as file:
                yield from self._format.read(file)
        except UnreadableOutputError as error:
            raise InputError(
                f"{self.name} exists and is not as a batch writes it: {error}. Give another --out, or mend the file."
            ) from error
        except UnicodeError as error:
            raise InputError(
                f'{self.name} is not UTF-8. Save it again as UTF-8 (in Excel, "CSV UTF-8"), or give another --out.'
            ) from error
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error.strerror}.") from error

    @contextmanager
    def continued(self, kept_rows: Iterable[SavedRow]) -> Iterator[Callable[[Row], None]]:
        """Replaces the file with one of `kept_rows`, and yields a function that adds a row and waits for the disk."""
        lines = map(self._format.encode_saved, kept_rows)
        first_line = next(lines, b"")  # Reading it settles the header, which the user may have changed during the load.
        with self._blaming_output(GlimmerError):
            with written_whole(self.path) as replacement:
                replacement.write(self._format.header() + first_line)
                replacement.writelines(lines)
            file = self.path.open("ab", buffering=0)  # A buffer would fail again as it closed, on a full disk.

        def append(row: Row) -> None:
            with self._blaming_output(GlimmerError):
                if not (self.path.exists() and os.path.samestat(os.fstat(file.fileno()), self.path.stat())):
                    raise GlimmerError(f"{self.name} was moved or replaced during the run. Run the command again.")
                unwritten = self._format.encode(row)
                while unwritten:
                    unwritten = unwritten[file.write(unwritten) :]
                os.fsync(file.fileno())

        with file:
            yield append

    @contextmanager
    def _blaming_output(self, kind: type[GlimmerError]) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "Close any program that has it open" if isinstance(error, PermissionError) else "Check its disk"
            raise kind(f"Cannot write {self.name}: {error.strerror}. {remedy}, or give another --out.") from error


def _choose_format(name: str, schema: Schema | None) -> CsvFormat | JsonlFormat:
    suffix = Path(name).suffix.lower()
    if suffix == ".csv":
        return CsvFormat(top_level_properties(schema or {}))
    if suffix == ".jsonl":
        return JsonlFormat(has_schema=schema is not None)
    raise InputError(f"--out must end in .jsonl or .csv, which chooses the format, and {name} does not.")
