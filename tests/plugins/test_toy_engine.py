"""An engine from another package, found through a real entry point."""

import json

import openai
import pytest

from support.headers import sparse_llama
from support.processes import command, server_process

GROUP = "moorage.engines"


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    return sparse_llama(folder, layers=1, hidden=8, intermediate=8, heads=1, kv_heads=1)


def test_it_serves_the_openai_client_and_an_undeclared_field_is_refused(install_plugin, model):
    env = install_plugin(GROUP, "echo = toy_engine:SPEC")
    with server_process(model, "--engine", "echo", env=env) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")

        def chat(**options):
            messages = [{"role": "user", "content": "one two three"}]
            return client.chat.completions.create(model="model", messages=messages, **options)

        def answer(**options):
            choice = chat(**options).choices[0]
            return choice.message.content, choice.finish_reason

        assert "echo, continuous batching" in json.dumps(server.client.get("/v1/models").json())
        assert answer() == ("one two three ", "stop")
        assert answer(max_tokens=2, temperature=0) == ("one two ", "length")
        assert answer(stop="three") == ("one two ", "stop")
        pieces = [chunk.choices[0].delta.content for chunk in chat(stream=True)]
        assert [piece for piece in pieces if piece] == ["one ", "two ", "three "]
        with pytest.raises(openai.BadRequestError, match="Echo cannot honour min_p"):
            chat(extra_body={"min_p": 0.1})


def test_an_unknown_name_lists_the_known_ones(install_plugin, model):
    env = install_plugin(GROUP, "echo = toy_engine:SPEC")
    done = command("run", model, "Hi", "--engine", "eco", env=env)
    assert "Did you mean 'echo'? Accepted: auto, echo, llama.cpp, openvino," in done.stderr


@pytest.mark.parametrize(
    ("entry_point", "reason"),
    [
        ("echo = no_such_module:SPEC", "cannot be imported (ModuleNotFoundError"),
        ("echo = toy_engine:EchoSpec", "not an instance of EngineSpec"),
        ("parrot = toy_engine:SPEC", "with that name"),
        ("vllm = toy_engine:SPEC", "already taken"),
    ],
)
def test_a_broken_or_clashing_plugin_is_named(install_plugin, model, entry_point, reason):
    done = command("run", model, "Hi", env=install_plugin(GROUP, entry_point))
    message = " ".join(done.stderr.split())
    assert done.returncode and entry_point in message and reason in message
    assert "uninstall moorage-" in message
