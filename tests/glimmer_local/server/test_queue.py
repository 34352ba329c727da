"""Waiting, leaving, and many clients at once."""

import gc
import json
import random
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest

from glimmer_local.engine.model import Model
from glimmer_local.model.decoder import Decoder
from glimmer_local.server.queue import RequestQueue
from tests.support.serving import (
    CHAT,
    MESSAGES,
    THEIR_WEATHER,
    WEATHER,
    encoded,
    invoke,
    real_server,
    script,
    turn,
    until,
    user,
)

ALIVE = {CHAT: b": keep-alive\n", MESSAGES: b"event: ping\n"}


class Gate:
    """Holds the model at the nth call until it is opened."""

    def __init__(self, calls):
        self.calls, self.reached, self.open = calls, threading.Event(), threading.Event()

    def __call__(self):
        self.calls -= 1
        if self.calls == 0:
            self.reached.set()
            assert self.open.wait(120)


def read_to(response, wanted):
    assert any(line == wanted for line in response)


@pytest.fixture(autouse=True)
def _quick_keep_alives(monkeypatch):
    monkeypatch.setattr("glimmer_local.server.exchange.KEEP_ALIVE_S", 0.02)


@pytest.mark.parametrize("path", ALIVE)
def test_a_full_line_is_kept_alive_and_one_who_leaves_in_prefill_keeps_it(here, monkeypatch, path):
    gate, block = Gate(4 * 8 + 2), Decoder.block  # in the ninth chunk
    monkeypatch.setattr(Decoder, "block", lambda *arguments: (gate(), block(*arguments)))
    long = {"messages": user(f"{path} " + "Hello there. " * 150), "stream": True, "max_tokens": 2}
    before = here.stats()["requests"]
    with ExitStack() as clients:
        running = clients.enter_context(here.open(path, long))
        assert gate.reached.wait(120)
        waiting = [clients.enter_context(here.open(path, long | {"messages": user("Hello")})) for _ in range(2)]
        for response in (running, *waiting):
            read_to(response, ALIVE[path])
        with here.open(path, long) as refused:
            assert (refused.status, refused.headers["retry-after"]) == (429, "1")
            assert json.load(refused)["error"]["type"] == "rate_limit_error"
        assert here.call(MESSAGES + "/count_tokens", {"messages": user("Hi")})[0] == 200
        assert (here.call("/health")[0], here.stats()["requests"]["waiting"]) == (200, 2)
    until(lambda: here.stats()["requests"]["waiting"] == 0)
    with here.open(path, long) as retry:
        gate.open.set()
        retry.read()
    after = here.stats()["requests"]
    assert (after["finished"] - before["finished"], after["cancelled"] - before["cancelled"]) == (1, 1)
    assert 7 * 64 <= here.replies[-1].usage.cached_tokens < here.replies[-1].usage.prompt_tokens - 1


@pytest.mark.parametrize("path", ALIVE)
def test_a_long_call_is_kept_alive_and_can_be_left(here, model, monkeypatch, path):
    script(monkeypatch, model, turn(("get_weather", invoke("get_weather", city="x" * 900))), gate := Gate(60))
    before, tools = here.stats()["requests"], [WEATHER if path == CHAT else THEIR_WEATHER]
    with here.open(path, {"messages": user("Go"), "tools": tools, "stream": True}) as response:
        assert gate.reached.wait(120)
        for _ in range(100):  # more than can have been sent before the call began
            read_to(response, ALIVE[path])
    until(lambda: here.call(MESSAGES + "/count_tokens", {"messages": user("Hi")})[0] == 200)
    gate.open.set()
    until(lambda: here.stats()["requests"] == before | {"cancelled": before["cancelled"] + 1})


@pytest.mark.parametrize("padding", [0, 100_000])
def test_those_who_leave_during_a_long_reply_are_forgotten_at_once(here, model, monkeypatch, padding):
    script(monkeypatch, model, turn(("user", "Hello")), gate := Gate(2))
    join, jobs = RequestQueue.join, weakref.WeakSet()
    monkeypatch.setattr(RequestQueue, "join", lambda line, job, nbytes: (jobs.add(job), join(line, job, nbytes)))
    monkeypatch.setattr(Model, "spare_bytes", 0)
    body = {"messages": user("Hello"), "max_tokens": 20, "stream": True}
    with here.open(CHAT, body) as running:
        try:
            assert gate.reached.wait(120)
            for _ in range(3):
                with closing(HTTPConnection(here.url.removeprefix("http://"))) as connection:
                    connection.request("POST", CHAT, json.dumps(body | {"user": " " * padding}))
                    until(lambda: here.stats()["requests"]["waiting"] == 1)
                until(lambda: here.stats()["requests"]["waiting"] == 0)
            until(lambda: (gc.collect(), len(jobs))[1] == 1)
        finally:
            gate.open.set()
        assert running.read().endswith(b"[DONE]\n\n")


def test_with_no_memory_to_spare_a_long_request_is_checked_in_its_turn(here, monkeypatch):
    prepare, alone = Model.prepare, []
    monkeypatch.setattr(Model, "spare_bytes", 0)
    monkeypatch.setattr(Model, "prepare", lambda *a, **k: (alone.append(k["alone"]), prepare(*a, **k))[1])
    body = {"messages": user("Hello"), "temperature": 0}
    replies = [here.call(CHAT, body | {"user": " " * padding})[1]["choices"] for padding in (0, 100_000)]
    assert (alone, replies[0]) == ([False, True], replies[1])
    assert here.call(CHAT, {"messages": user("Hello " * 200_000)})[1]["error"]["code"] == "context_length_exceeded"


@pytest.mark.slow
def test_a_soak_of_500_requests_from_8_clients(toy):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(toy / 'red-blue.png')}"}}

    def one(number):
        chance = random.Random(number)
        path, kind = chance.choice([CHAT, MESSAGES]), chance.choice("nnnwibbdds")
        name, city = (
            chance.choice(["Ada", "Ben", "Cleo", "Dev", "Eli", "Fay"]),
            chance.choice(["Paris", "Oslo", "Lima"]),
        )
        told = {"role": "assistant", "content": "Nice to meet you.", "reasoning_content": "A name."}
        if path == MESSAGES:
            told["content"] = [{"type": "thinking", "thinking": "A name."}, {"type": "text", "text": told["content"]}]
        body, expected = {"messages": [*user(f"My name is {name}."), told, *user("What is my name?")]}, f"is {name}."
        if kind == "w":
            tools = [WEATHER if path == CHAT else THEIR_WEATHER]
            body, expected = {"messages": user(f"What is the weather in {city}?"), "tools": tools}, city
        elif kind == "i":
            question = user([image, {"type": "text", "text": "What is in this image?"}])
            path, body, expected = CHAT, {"messages": question}, "Left is red and right is blue."
        elif kind == "b":
            bad = [json.dumps(body)[:-9], {"messages": 5}, body | {"n": 3}, {"messages": user("Hello " * 2000)}]
            assert server.call(path, chance.choice(bad))[0] == 400
            return
        with server.open(path, body | {"temperature": 0, "stream": kind in "ds"}) as response:
            assert response.status == 200
            if kind == "d":
                for _ in range(chance.choice([0, 2, 12])):
                    response.readline()
            elif kind == "s":
                events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
                deltas = [event.get("choices", [event])[0].get("delta", {}) for event in events]
                assert "".join(d.get("content") or d.get("text") or "" for d in deltas) == f"Your name {expected}"
            else:
                assert expected in response.read().decode()

    def settled():
        return until(lambda: (s := server.stats())["requests"]["running"] == 0 and s)

    flags = "-m", toy / "nvfp4", "--draft", toy / "assistant", "--draft-depth", 15, "--context", 1024
    with real_server(*flags) as server, ThreadPoolExecutor(8) as clients:
        list(clients.map(one, range(150)))
        early = settled()
        list(clients.map(one, range(150, 500)))
        late = settled()
        print(early["memory"], late["memory"], late["requests"])
        assert late["memory"]["resident_bytes"] - early["memory"]["resident_bytes"] < 8 << 20
        assert (late["requests"]["waiting"], late["requests"]["finished"] > 250) == (0, True)
        server.process.send_signal(signal.SIGINT)
        assert (server.process.wait(60), "Traceback" in server.log.read_text()) == (130, False)
