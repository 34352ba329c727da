"""A checkpoint's JSON settings, read so that a missing or senseless value is named rather than crashed on."""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from glimmer_local.errors import CheckpointError

MAX_INTEGER = 2**31
MAX_LAYERS = 1024  # A damaged count of layers is refused before anything is built for each.
MAX_SHOWN_CHARACTERS = 80  # of a bad value, in a message


@dataclass(frozen=True)
class ConfigReader:
    values: dict[str, Any]
    origin: str  # What messages call these settings: their file, and their section within it.

    @classmethod
    def read(cls, path: Path, required: bool = True) -> "ConfigReader":
        if not required and not path.exists():
            return cls({}, str(path))
        try:
            values = json.loads(path.read_bytes())  # Given bytes, json detects the encoding and any BOM.
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}. Download the model again.") from error
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is not valid JSON ({error}). Download it again.") from error
        if not isinstance(values, dict):
            raise CheckpointError(f"{path} should hold a JSON object. Download it again.")
        return cls(values, str(path))

    def get(self, key: str, default: Any = None) -> Any:
        """A null counts as missing."""
        value = self.values.get(key)
        return default if value is None else value

    def section(self, key: str, required: bool = True) -> "ConfigReader":
        value = self.get(key, None if required else {})
        if not isinstance(value, dict):
            raise self.refuse(key, "an object")
        return ConfigReader(value, f"{self.origin} ({key})")

    def integer(self, key: str, default: int | None = None, least: int = 1, most: int = MAX_INTEGER) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.refuse(key, f"a whole number from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise self.refuse(key, "a number of 0 or more")
        return float(value)

    def choice(self, key: str, choices: Collection[Any], default: Any = None) -> Any:
        value = self.get(key, default)
        if value not in list(choices):  # The value may be unhashable.
            raise self.refuse(key, " or ".join(map(json.dumps, choices)))
        return value

    def items(self, key: str, length: int, default: list[Any], choices: Collection[Any] = ()) -> list[Any]:
        """A list of `length` entries. Each must be one of `choices` or, if none are given, a number."""
        value = self.get(key, default)
        if not isinstance(value, list) or len(value) != length:
            raise self.refuse(key, f"a list of {length} entries")
        entries = [ConfigReader({key: entry}, self.origin) for entry in value]
        if choices:
            return [entry.choice(key, choices) for entry in entries]
        return [entry.number(key) for entry in entries]

    def refuse(self, key: str, wanted: str) -> CheckpointError:
        """The error for a key whose value is not what is `wanted`. The caller raises it."""
        shown = "missing"
        if key in self.values:
            shown = json.dumps(self.values[key], default=lambda _: "...")[:MAX_SHOWN_CHARACTERS]
        return CheckpointError(f"{self.origin}: {key} is {shown}, but glimmer needs {wanted}.")
