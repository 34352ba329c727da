"""Servers on loopback: the real command, and one in this process whose model says what a test tells it to."""

import base64
import http.client
import json
import re
import subprocess
import tempfile
import threading
import time
from collections import deque
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import anthropic
import openai

from glimmer_local.sampling.sample import Sampler
from glimmer_local.server.app import make_app
from glimmer_local.server.guard import Guard
from glimmer_local.server.listen import bound, listening
from glimmer_local.server.queue import RequestQueue
from tests.support.commands import GLIMMER, ROOT

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {"name": "get_weather", "description": "Get the weather.", "parameters": CITY},
}
THEIR_WEATHER = {"name": "get_weather", "description": "Get the weather.", "input_schema": CITY}


@dataclass
class Server:
    url: str
    key: str = "none"
    process: subprocess.Popen | None = None
    log: Path | None = None

    def __post_init__(self):
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=self.key, max_retries=0)

    @contextmanager
    def open(self, path, body=None, **headers):
        """Leaving the block hangs up."""
        with closing(http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=120)) as connection:
            data = json.dumps(body) if isinstance(body, dict | list) else body
            headers = {"x-api-key": self.key} | {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request("GET" if body is None else "POST", path, data, headers)
            with closing(connection.getresponse()) as response:
                yield response

    def call(self, path, body=None, **headers):
        with self.open(path, body, **headers) as response:
            return response.status, json.load(response)

    def stats(self):
        return self.call("/v1/stats")[1]


def until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


@contextmanager
def real_server(*flags, key="none"):
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder) / "log").open("w") as file:
        command = [*GLIMMER, "serve", "--port", "0", *map(str, flags)]
        with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, stderr=file) as process:
            try:
                until(lambda: process.poll() is not None or "Anthropic clients" in log.read_text())
                assert process.poll() is None, log.read_text()
                yield Server(re.search(r"at (http://\S+)", log.read_text())[1], key, process, log)
            finally:
                process.kill()


@contextmanager
def server_here(model, places=2):
    replies = []
    line = RequestQueue(model, places, replies.append)
    worker = threading.Thread(target=line.work)
    with bound("127.0.0.1", 0) as listener, listening(make_app(line, Guard("127.0.0.1"), "toy"), listener) as url:
        worker.start()
        try:
            server = Server(url)
            server.replies = replies
            yield server
        finally:
            line.stop()
            worker.join()


def script(monkeypatch, model, raw, each=lambda: None):
    """The model then says this wherever it is allowed to, and what it likes otherwise. `[[` is a plain `<`."""
    tokenizer = model._engine.prompts.tokenizer
    tokens = deque(tokenizer.encode(raw.replace("[[", tokenizer.as_text("<"))))

    def choose(self, logits, position):
        each()
        return tokens.popleft() if tokens and logits[tokens[0]].isfinite() else int(logits.argmax())

    monkeypatch.setattr(Sampler, "choose", choose)


def invoke(name, **values):
    parameters = "".join(f'<atem:parameter name="{key}">{value}</atem:parameter>\n' for key, value in values.items())
    return f'<atem:function_calls>\n<atem:invoke name="{name}">\n{parameters}</atem:invoke>\n</atem:function_calls>'


def turn(*messages):
    """From (recipient, body) pairs."""
    return "<|eom|><|start|>assistant".join(f" to={to}<|message|>{body}" for to, body in messages) + "<|eot|>"


def user(text):
    return [{"role": "user", "content": text}]


def encoded(path):
    return base64.b64encode(Path(path).read_bytes()).decode()
