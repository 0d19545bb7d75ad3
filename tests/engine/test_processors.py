"""Vision models start and answer without torchvision, which no install brings."""

import base64
import io

import PIL.Image
import pytest

from support import tiny, vision
from support.running import served

QUESTION = "What is shown in this image?"


def ask(client, pictures):
    urls = (f"data:image/png;base64,{base64.b64encode(each).decode()}" for each in pictures)
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    message = {"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}
    body = {"messages": [message], "max_tokens": 8, "temperature": 0}
    response = client.post("/v1/chat/completions", json=body)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize("family", vision.BUILDERS)
def test_text_and_pictures_are_answered_as_transformers_does(tmp_path, family):
    folder = vision.BUILDERS[family](tmp_path)
    decode, answers = vision.processor(folder).decode, set()
    with served(folder) as client:
        for pictures in ([], [tiny.picture()], [tiny.picture("blue"), tiny.picture(size=(90, 40))]):
            opened = [PIL.Image.open(io.BytesIO(each)) for each in pictures]
            expected = decode(vision.greedy(folder, QUESTION, opened), skip_special_tokens=True)
            assert ask(client, pictures).strip() == expected.strip()
            answers.add(expected)
    assert len(answers) == 3
