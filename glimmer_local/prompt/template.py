"""The checkpoint's chat template, rendered in a sandbox and in the environment that transformers gives it."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from glimmer_local.checkpoint.config_reader import ConfigReader
from glimmer_local.errors import CheckpointError, InputError


class Template:
    def __init__(self, source: str, settings: ConfigReader, path: Path) -> None:
        self.has_tools = "<atem:" in source  # of the one kind that we can read back
        # A token is stored as its text, or as an object that holds it.
        self.tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name in ("bos_token", "eos_token", "pad_token", "unk_token")
            if (token := settings.get(name))
        }
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **style: json.dumps(value, **{"ensure_ascii": False, **style})
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = environment.from_string(source)
        except (jinja2.TemplateError, RecursionError) as error:
            raise CheckpointError(f"Cannot read the chat template in {path}: {error}. Download it again.") from error

    def render(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        given = {name: value for name, value in variables.items() if value is not None}
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, **self.tokens, **given)
        except (jinja2.TemplateError, TypeError, LookupError, ArithmeticError, ValueError, RecursionError) as error:
            raise InputError(f"The model's chat template cannot render these messages: {error}") from error


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
