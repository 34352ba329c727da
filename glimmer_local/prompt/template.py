"""The checkpoint's chat template, rendered in a sandbox and in the environment that transformers gives it."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.errors import CheckpointError, InputError

# transformers defines these even when there are none, and templates test them with `is not none`.
ALWAYS_DEFINED = {"tools": None, "documents": None, "add_generation_prompt": True}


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
        messages = [_with_thinking(message) for message in messages]
        try:
            return self._template.render(self.tokens | ALWAYS_DEFINED | defined, messages=messages)
        except (jinja2.TemplateError, TypeError, LookupError, ArithmeticError, ValueError, RecursionError) as error:
            raise InputError(f"The model's chat template cannot render these messages: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the text that a fine-tune was trained on. It renders as its body, in its own scope."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        tag = next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=tag.lineno)


def _with_thinking(message: dict[str, Any]) -> dict[str, Any]:
    """transformers offers a message's reasoning under a second name."""
    if "reasoning_content" not in message:
        return message
    return {"thinking": message["reasoning_content"]} | message


def _read_named_tokens(tokenizer_config: ConfigReader) -> dict[str, Any]:
    """The text of each named token that the model has. A token is stored as its text, or as an object that holds it."""
    stored = {name: token for name, token in tokenizer_config.values.items() if name.endswith("_token")}
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(tokenizer_config.get(key), dict):  # In a list, they have no names.
            stored |= tokenizer_config.get(key)
    tokens = {}
    for name, token in stored.items():
        text = token.get("content") if isinstance(token, dict) else token
        if isinstance(text, str):  # `add_bos_token`, for one, is a flag.
            tokens[name] = text
    return tokens


def _make_environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = _strftime_now
    return environment


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter would escape HTML and all that is not ASCII. The arguments are in transformers' order."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)
