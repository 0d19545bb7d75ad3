"""Each way of asking about a picture gets an answer about that picture."""

import base64

import pytest

from support import real, tiny
from support.processes import server_process
from support.web import web_server

pytestmark = pytest.mark.slow


def square(colour):
    return tiny.picture(colour, (256, 256))


def test_both_toolkit_bodies_and_openai_messages():
    with (
        web_server(lambda path, headers: (200, {}, square(path[1:]))) as pictures,
        server_process(
            real.VISION, "--task", "image-to-text", "--allow-host", "127.0.0.1"
        ) as server,
    ):
        for colour, prompt in [
            ("red", "what color is this image?"),
            ("blue", "[INST] <image>\nWhat color is shown in this image? [/INST]"),
        ]:
            body = {"inputs": f"{pictures}/{colour}", "prompt": prompt}
            (answer,) = server.client.post("/invocations", json=body).json()
            assert colour in answer["generated_text"].lower()
            assert "<" not in answer["generated_text"]

        uri = "data:image/png;base64," + base64.b64encode(square("green")).decode()
        content = [
            {"type": "text", "text": "What color is this?"},
            {"type": "image_url", "image_url": {"url": uri}},
        ]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 30}
        (choice,) = server.client.post("/v1/chat/completions", json=body).json()["choices"]
        assert "green" in choice["message"]["content"].lower()
        assert choice["finish_reason"] == "stop"
