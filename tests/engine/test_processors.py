"""Vision models start and answer without torchvision, which no install brings."""

import base64
import io
import json
from importlib.util import find_spec

import PIL.Image
import pytest
import torch
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

import moorage
from moorage.catalog.features import needs_torchvision
from support import tiny, vision
from support.checking import faults
from support.running import served, start_refusal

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


@pytest.mark.skipif(find_spec("torchvision"), reason="torchvision is installed")
@pytest.mark.parametrize("family", ["Llama4", "Pixtral"])
def test_a_processor_that_needs_torchvision_is_refused_here_and_packed_with_it(tmp_path, family):
    folder = vision.save_qwen2_5_vl(tmp_path / "model")
    classes = {"image_processor_type": f"{family}ImageProcessorFast"}
    classes["processor_class"] = f"{family}Processor"
    (folder / "preprocessor_config.json").write_text(json.dumps(classes))
    config = json.loads((folder / "config.json").read_text())
    config["model_type"] = {"Llama4": "llama4", "Pixtral": "mistral3"}[family]
    config |= {"text_config": None, "vision_config": None}
    (folder / "config.json").write_text(json.dumps(config))
    command = f"pip install torch==={torch.__version__.partition('+')[0]} torchvision"
    assert faults(folder)["missing-library"].fix == start_refusal(folder).fix == command
    package = moorage.pack(folder, target="databricks", output=tmp_path / "out", force=True)
    assert "torchvision" in (package.path / "requirements.txt").read_text().split()


def test_check_knows_the_image_processors_that_have_no_pillow_backend():
    backends = [each for each in IMAGE_PROCESSOR_MAPPING_NAMES.values() if each.get("torchvision")]
    with_pillow = {each["torchvision"] for each in backends if each.get("pil")}
    for name in {each["torchvision"] for each in backends} - {"PixtralImageProcessor"}:
        assert needs_torchvision([{"image_processor_type": name}]) == (name not in with_pillow), (
            name
        )


def test_smolvlm2_needs_neither_torchvision_nor_num2words(tmp_path):
    tiny.save(tmp_path, tiny.tokenizer(tiny.VICUNA_TEMPLATE))
    classes = {
        "image_processor_type": "SmolVLMImageProcessor",
        "processor_class": "SmolVLMProcessor",
    }
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(classes))
    chat = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    assert vision.processor(tmp_path).apply_chat_template(chat) == "USER: Hi "
