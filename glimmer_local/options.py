"""The options of loading and of a request, checked before any work is done. Errors use the command's flag names."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import date
from typing import Any, Literal, Self, get_args

from glimmer_local.errors import InputError
from glimmer_local.units import parse_budget, parse_tokens

KvCache = Literal["exact", "k8v8", "k6v4", "k5v4", "k4v4", "k4v2"]
PackedFormat = Literal["nvfp4", "nf4"]
Quantize = Literal["auto", "none", "nvfp4", "nf4"]
Head = Literal["auto", "exact", "int8", "nvfp4"]
Dtype = Literal["auto", "float32"]
Strength = Literal["low", "medium", "high", "xhigh"]
Schema = Mapping[str, Any]

ALIASES = {
    "glimmer": "RedHatAI/Muse-Glimmer-30B-NVFP4",
    "glimmer-gguf": "meta-models/Muse-Glimmer-30B-GGUF:Q4_K_M",
    "smol": "HuggingFaceTB/SmolVLM-256M-Instruct",
}

MAX_LOGPROBS = 1 << 20
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 256
MAX_DEPTH = 64  # of objects and lists inside one another. A schema spends two on each level of what it describes.


class _Options:
    @classmethod
    def of(cls, keywords: dict[str, Any]) -> Self:
        """From keywords, where None stands for the default."""
        known = [field.name for field in fields(cls)]  # type: ignore[arg-type]
        if unknown := keywords.keys() - known:
            raise InputError(f"Unknown option {min(unknown)!r}. The options are {', '.join(known)}.")
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    def _choice(self, name: str, choices: object) -> None:
        if (value := getattr(self, name)) not in (None, *get_args(choices)):
            raise InputError(f"{_flag(name)} must be one of {', '.join(get_args(choices))}, not {value!r}.")

    def _number(self, name: str, least: float, most: float = math.inf, whole: bool = True) -> None:
        if (value := getattr(self, name)) is None:
            return
        numeric = isinstance(value, int if whole else (int, float)) and not isinstance(value, bool)
        if not (numeric and least <= value <= most and value != math.inf):
            span = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
            raise InputError(f"{_flag(name)} must be a {'whole ' * whole}number {span}, not {value!r}.")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class LoadOptions(_Options):
    mmproj: str | os.PathLike[str] | None = None
    vram_budget: str | int | None = None
    host_budget: str | int | None = None
    context: str | int | None = None
    kv_cache: KvCache | None = None  # k5v4, for the head sizes that it has
    quantize: Quantize = "auto"
    head: Head = "auto"
    draft: str = "auto"
    draft_depth: str | int = "auto"
    prefill_chunk: int | None = None
    image_max_tokens: int | None = None
    text_only: bool = False
    device: str = "auto"
    dtype: Dtype = "auto"

    def __post_init__(self) -> None:
        if self.vram_budget is not None:
            parse_budget(self.vram_budget, "--vram-budget")
        if self.host_budget is not None:
            parse_budget(self.host_budget, "--host-budget", zero=True)
        if self.context is not None:
            parse_tokens(self.context, "--context")
        self._choice("kv_cache", KvCache)
        self._choice("quantize", Quantize)
        self._choice("head", Head)
        self._choice("dtype", Dtype)
        if isinstance(self.draft, os.PathLike):
            object.__setattr__(self, "draft", os.fspath(self.draft))
        if not isinstance(self.draft, str) or not self.draft:
            raise InputError(f"--draft must be auto, none, ngram or a DFlash model, not {self.draft!r}.")
        if str(self.draft_depth) not in ("auto", *map(str, range(1, 16))):
            raise InputError(f"--draft-depth must be auto or a whole number from 1 to 15, not {self.draft_depth!r}.")
        self._number("prefill_chunk", 1)
        self._number("image_max_tokens", 1)
        if not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", str(self.device)):
            raise InputError(f"--device must be auto, cpu, cuda or cuda:N, not {self.device!r}.")


@dataclass(frozen=True)
class RequestOptions(_Options):
    """Sampling options left at None take the checkpoint's defaults."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    logprobs: int = 0
    reasoning: Strength | None = None
    max_reasoning_tokens: int | None = None
    current_date: str | date | None = None
    stop: str | Sequence[str] = ()
    tool_choice: str | Mapping[str, Any] = "auto"  # these three are as in OpenAI's API
    parallel_tool_calls: bool = True
    response_format: Mapping[str, Any] | None = None
    each_token: bool = False

    def __post_init__(self) -> None:
        self._number("max_tokens", 1)
        self._number("max_reasoning_tokens", 0)
        self._number("temperature", 0, whole=False)
        self._number("top_p", 0, 1, whole=False)
        self._number("top_k", 0)
        self._number("min_p", 0, 1, whole=False)
        self._number("seed", -(2**63), 2**64)
        self._number("logprobs", 0, MAX_LOGPROBS)
        self._choice("reasoning", Strength)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        strings = isinstance(stop, Sequence) and all(isinstance(one, str) and one for one in stop)
        if not strings or len(stop) > MAX_STOP_STRINGS or any(len(one) > MAX_STOP_CHARACTERS for one in stop):
            raise InputError(f"stop takes up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_CHARACTERS} characters.")
        object.__setattr__(self, "stop", tuple(stop))
        if self.tool_choice not in ("auto", "none", "required") and not self.chosen_tool:
            named = '{"type": "function", "function": {"name": ...}}'
            raise InputError(f"tool_choice must be auto, none, required or {named}.")
        if self.schema is not None and self.stop:
            raise InputError("A stop string would cut short the JSON that response_format asks for. Give only one.")

    @property
    def chosen_tool(self) -> str | None:
        function = self.tool_choice.get("function") if isinstance(self.tool_choice, Mapping) else None
        return name if isinstance(function, Mapping) and isinstance(name := function.get("name"), str) else None

    @property
    def schema(self) -> Schema | None:
        """That the answer must have."""
        match self.response_format:
            case None | {"type": "text"}:
                return None
            case {"type": "json_schema", "json_schema": {"schema": schema}} | {
                "type": "json_object",
                "schema": {**schema},
            }:
                return checked_object(schema, "The schema")
            case {"type": "json_object"}:
                return {"type": "object"}
        raise InputError('response_format needs the type text, json_object, or json_schema with a "schema" inside it.')


def default_model() -> str:
    return os.environ.get("GLIMMER_MODEL") or "glimmer"


def checked_json(value: object, what: str, depth: int = 0) -> Any:
    """A copy of `value` that is made of JSON's own types. `what` names the value in the error."""
    if depth > MAX_DEPTH:
        raise InputError(f"{what} is nested more than {MAX_DEPTH} deep. Flatten it.")
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: checked_json(inner, what, depth + 1) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [checked_json(inner, what, depth + 1) for inner in value]
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise InputError(f"{what} holds {value!r:.40}, which is not JSON.")


def checked_object(value: object, what: str) -> dict[str, Any]:
    """As `checked_json`, for a value that must be a JSON object."""
    if not isinstance(value, Mapping):
        raise InputError(f"{what} must be a JSON object, not {type(value).__name__}.")
    checked: dict[str, Any] = checked_json(value, what)
    return checked
