"""How to point each client at this server. docs/clients.md has the same recipes, with more about each."""

import json
from typing import NamedTuple

MODEL = "glimmer"  # The server answers to any name, and this one needs no quoting in any language.
KEY_VARIABLE = "GLIMMER_API_KEY"
MAX_OUTPUT_TOKENS = 32768


class Snippet(NamedTuple):
    client: str
    code: str
    note: str = ""


def snippets(url: str, context: int, has_key: bool) -> list[Snippet]:
    """`url` has no slash at its end. No snippet holds the key itself."""
    return [write(url, context, has_key) for write in WRITERS]


def _curl(url: str, _context: int, has_key: bool) -> Snippet:
    lines = [f"curl {url}/v1/chat/completions", '-H "Content-Type: application/json"']
    if has_key:
        lines.append(f'-H "Authorization: Bearer ${KEY_VARIABLE}"')
    lines.append("""-d '{"messages": [{"role": "user", "content": "Hello"}]}'""")
    return Snippet("curl", " \\\n  ".join(lines))


def _openai(url: str, _context: int, has_key: bool) -> Snippet:
    code = f"""{_import_os(has_key)}from openai import OpenAI

client = OpenAI(base_url="{url}/v1", api_key={_python_key(has_key)})
reply = client.chat.completions.create(model="{MODEL}", messages=[{{"role": "user", "content": "Hello"}}])
print(reply.choices[0].message.content)"""
    return Snippet("OpenAI's SDK", code)


def _anthropic(url: str, _context: int, has_key: bool) -> Snippet:
    code = f"""{_import_os(has_key)}from anthropic import Anthropic

client = Anthropic(base_url="{url}", api_key={_python_key(has_key)})
reply = client.messages.create(model="{MODEL}", max_tokens=4096, messages=[{{"role": "user", "content": "Hello"}}])
print(reply.content[-1].text)"""
    return Snippet("Anthropic's SDK", code)


def _claude_code(url: str, context: int, has_key: bool) -> Snippet:
    code = f"""ANTHROPIC_BASE_URL={url} ANTHROPIC_AUTH_TOKEN={_shell_key(has_key)} \\
ANTHROPIC_MODEL={MODEL} CLAUDE_CODE_MAX_CONTEXT_TOKENS={context} claude"""
    return Snippet("Claude Code", code)


def _opencode(url: str, context: int, has_key: bool) -> Snippet:
    options = {"baseURL": f"{url}/v1"}
    if has_key:
        options["apiKey"] = f"{{env:{KEY_VARIABLE}}}"
    limit = {"context": context, "output": min(MAX_OUTPUT_TOKENS, context // 4)}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {MODEL: {"limit": limit}}}
    config = {"model": f"glimmer/{MODEL}", "provider": {"glimmer": provider}}
    return Snippet("OpenCode", json.dumps(config, indent=2), "Put this in opencode.json.")


def _codex(url: str, context: int, has_key: bool) -> Snippet:
    code = f'''model = "{MODEL}"
model_provider = "glimmer"
model_context_window = {context}

[model_providers.glimmer]
name = "glimmer"
base_url = "{url}/v1"'''
    if has_key:
        code += f'\nenv_key = "{KEY_VARIABLE}"'
    return Snippet("Codex", code, "Put this in ~/.codex/config.toml.")


def _openai_agents(url: str, _context: int, has_key: bool) -> Snippet:
    code = f"""OPENAI_BASE_URL={url}/v1 OPENAI_API_KEY={_shell_key(has_key)} \\
OPENAI_AGENTS_DISABLE_TRACING=1 python agent.py"""
    return Snippet("openai-agents", code, "Without the last variable, the package sends traces to OpenAI.")


def _ollama(url: str, _context: int, has_key: bool) -> Snippet:
    headers = f', headers={{"Authorization": "Bearer " + {_python_key(has_key)}}}' if has_key else ""
    code = f"""{_import_os(has_key)}from ollama import Client

client = Client(host="{url}"{headers})
print(client.chat(model="{MODEL}", messages=[{{"role": "user", "content": "Hello"}}]).message.content)"""
    return Snippet("Ollama's clients", code, f"Wherever a program asks for Ollama's address, give it {url}.")


def _llm(url: str, _context: int, has_key: bool) -> Snippet:
    code = f"""- model_id: {MODEL}
  model_name: {MODEL}
  api_base: {url}/v1
  vision: true
  supports_tools: true
  supports_schema: true"""
    note = f"Put this in extra-openai-models.yaml, beside the file that “llm logs path” names. Run “llm -m {MODEL}”."
    if has_key:
        code += "\n  api_key_name: glimmer"
        note += " Give it the key with “llm keys set glimmer”."
    return Snippet("llm", code, note)


def _import_os(has_key: bool) -> str:
    return "import os\n" if has_key else ""


def _python_key(has_key: bool) -> str:
    return f'os.environ["{KEY_VARIABLE}"]' if has_key else '"none"'


def _shell_key(has_key: bool) -> str:
    return f'"${KEY_VARIABLE}"' if has_key else "none"


WRITERS = (_curl, _openai, _anthropic, _claude_code, _opencode, _codex, _openai_agents, _ollama, _llm)
