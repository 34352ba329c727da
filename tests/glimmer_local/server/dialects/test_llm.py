"""The `llm` package, set up as docs/clients.md says."""

import json

import pytest

from tests.support.serving import invoke, script, turn


@pytest.mark.parametrize("uses_responses", [False, True])
def test_llm_completes_a_streamed_tool_loop(server, model, monkeypatch, last_prompt, tmp_path, uses_responses):
    monkeypatch.setenv("LLM_USER_PATH", str(tmp_path))
    import llm

    entry = {"model_id": "glimmer", "model_name": "glimmer", "api_base": f"{server.url}/v1", "supports_tools": True}
    (tmp_path / "extra-openai-models.yaml").write_text(json.dumps([entry | {"responses": uses_responses}]))

    def get_weather(city: str) -> str:
        """Get the weather."""
        script(monkeypatch, model, turn(("user", f"It rains in {city}.")))
        return "rainy"

    script(monkeypatch, model, turn(("self", "Hm."), ("get_weather", invoke("get_weather", city="Oslo"))))
    chain = llm.get_model("glimmer").chain("What is the weather in Oslo?", tools=[get_weather])
    assert chain.text().strip() == "It rains in Oslo."
    assert "to=self<|message|>Hm." in last_prompt()
