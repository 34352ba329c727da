"""The checkpoint's chat template, rendered in a sandbox and in the environment that transformers gives it."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.errors import CheckpointError, InputError

NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


class Template:
    def __init__(self, source: str, tokenizer_config: ConfigReader, path: Path) -> None:
        self.has_tools = "<atem:" in source  # ATEM is the only format of tool calls that we can parse
        self.tokens = _read_named_tokens(tokenizer_config)
        try:
            self._template = _make_environment().from_string(source)
        except (jinja2.TemplateError, RecursionError) as error:
            raise CheckpointError(f"Cannot read the chat template in {path}: {error}. Download it again.") from error

    def render(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        """A variable that is None is left undefined, so that the template uses its own default."""
        defined = {name: value for name, value in variables.items() if value is not None}
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, **self.tokens, **defined)
        except (jinja2.TemplateError, TypeError, LookupError, ArithmeticError, ValueError, RecursionError) as error:
            raise InputError(f"The model's chat template cannot render these messages: {error}") from error


def _read_named_tokens(tokenizer_config: ConfigReader) -> dict[str, Any]:
    """The text of each named token that the model has. A token is stored as its text, or as an object that holds it."""
    tokens = {}
    for name in NAMED_TOKENS:
        if token := tokenizer_config.get(name):
            tokens[name] = token.get("content") if isinstance(token, dict) else token
    return tokens


def _make_environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = _strftime_now
    return environment


def _to_json(value: object, **style: Any) -> str:
    """Jinja's own filter would escape HTML and all that is not ASCII."""
    style.setdefault("ensure_ascii", False)
    return json.dumps(value, **style)


def _raise_exception(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
