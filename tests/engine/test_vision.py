import base64
import io
from concurrent.futures import ThreadPoolExecutor

import PIL.Image
import pytest
import transformers

from moorage.tasks.media import Fetcher
from support import tiny
from support.processes import metric
from support.running import client_for, engine_for, invoke
from support.web import web_server

QUESTION = "What is shown in this image?"
PNG = tiny.picture()
ENCODED = base64.b64encode(PNG).decode()
DATA_URI = f"data:image/png;base64,{ENCODED}"
SHORT = {"max_new_tokens": 8}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_llava_next(tmp_path_factory.mktemp("llava"))


@pytest.fixture(scope="module")
def client(folder):
    with (
        engine_for(folder, task="image-to-text") as engine,
        client_for(engine, Fetcher(["127.0.0.1"])) as client,
    ):
        yield client


def reference(folder, content=PNG, question=QUESTION, new_tokens=8):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    image = PIL.Image.open(io.BytesIO(content))
    inputs = processor(
        images=image,
        text=f"USER: <image>{question} ASSISTANT:".replace("<image>", "<image>\n"),
        return_tensors="pt",
    )
    output = model.generate(**inputs, max_new_tokens=new_tokens)[0, inputs["input_ids"].shape[1] :]
    return processor.decode(output, skip_special_tokens=True)


@pytest.mark.parametrize(
    "body",
    [
        {"inputs": ENCODED, "prompt": QUESTION},
        {"inputs": DATA_URI, "prompt": f"[INST] <image>\n{QUESTION} [/INST]"},
        {"inputs": DATA_URI, "prompt": f"USER: <image>\n{QUESTION} ASSISTANT:"},
        {"inputs": DATA_URI, "parameters": {"prompt": QUESTION}},
        {"inputs": {"image": DATA_URI, "text": f"<image>{QUESTION}"}},
        {"inputs": QUESTION, "image": ENCODED},
        {"prompt": QUESTION, "image": ENCODED},
        {"inputs": f"![]({DATA_URI}){QUESTION}"},
    ],
    ids=range(8),
)
def test_every_body_reaches_the_models_own_template(client, folder, body):
    response = client.post("/invocations", json=body | SHORT)
    assert response.json() == [{"generated_text": reference(folder)}]


def test_a_url_and_a_raw_body(client, folder):
    with web_server(lambda path, headers: (200, {}, PNG)) as url:
        assert invoke(client, url, prompt=QUESTION, **SHORT) == [
            {"generated_text": reference(folder)}
        ]
    raw = client.post(
        "/invocations",
        content=PNG,
        params={"prompt": QUESTION},
        headers={"Content-Type": "image/png"},
    )
    assert raw.json() == [{"generated_text": reference(folder, new_tokens=256)}]


@pytest.mark.parametrize("text", [QUESTION, f"[INST] <image>\n{QUESTION} [/INST]"])
def test_openai_messages(client, folder, text):
    content = [
        {"type": "image_url", "image_url": {"url": DATA_URI}},
        {"type": "text", "text": text},
    ]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 8}
    answer = client.post("/v1/chat/completions", json=body).json()
    assert answer["choices"][0]["message"]["content"] == reference(folder)


def test_different_images_share_a_batch_and_a_damaged_one_fails_alone(client, folder):
    work = [
        (tiny.picture("blue", (30, 90)), "Why?"),
        (PNG, QUESTION),
        (tiny.picture("green", (90, 90)), "And now?"),
    ]
    before = metric(client, "moorage_batch_size_sum")
    items = [{"image": base64.b64encode(image).decode(), "text": text} for image, text in work]
    with ThreadPoolExecutor(1) as pool:
        damaged = pool.submit(
            client.post, "/invocations", content=PNG[:70], headers={"Content-Type": "image/png"}
        )
        assert invoke(client, items, **SHORT) == [
            [{"generated_text": reference(folder, *w)}] for w in work
        ]
    assert damaged.result().json()["problem"] == "invalid-image"
    assert metric(client, "moorage_batch_size_sum") - before > 3


def test_no_body_can_name_a_local_file(client, tmp_path):
    path = tmp_path / "a photo.png"
    path.write_bytes(PNG)
    parts = [{"type": "image", key: str(path)} for key in ("url", "image", "path")]
    parts.append({"type": "image_url", "image_url": {"url": path.as_uri()}})
    bodies = [{"inputs": str(path)}, {"inputs": "Hi there", "parameters": {"images": [str(path)]}}]
    bodies += [
        {key: [{"role": "user", "content": [part]}]}
        for part in parts
        for key in ("inputs", "messages")
    ]
    assert {client.post("/invocations", json=body).status_code for body in bodies} == {400}


def test_a_captioner_needs_no_question(tmp_path):
    small = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    text = small | {
        "vocab_size": tiny.VOCABULARY,
        "bos_token_id": 0,
        "sep_token_id": 1,
        "initializer_range": 0.5,
    }
    config = transformers.BlipConfig(
        text_config=text, vision_config=small | {"image_size": 32, "patch_size": 8}
    )
    model = transformers.BlipForConditionalGeneration(config).eval()
    images = transformers.BlipImageProcessorPil(size={"height": 32, "width": 32})
    processor = transformers.BlipProcessor(images, tiny.tokenizer(None, wrap="<s> $A </s>"))
    tiny.save(tmp_path, model, processor)
    inputs = processor(images=PIL.Image.open(io.BytesIO(PNG)), return_tensors="pt")
    expected = processor.decode(model.generate(**inputs, **SHORT)[0], skip_special_tokens=True)
    with engine_for(tmp_path) as engine, client_for(engine) as client:
        assert invoke(client, ENCODED, **SHORT) == [{"generated_text": expected}]


def test_a_captioner_without_a_processor_says_that_it_takes_no_prompt(tmp_path):
    small = {
        "hidden_size": 64,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    model = transformers.VisionEncoderDecoderModel(
        encoder=transformers.ViTModel(transformers.ViTConfig(**small)),
        decoder=tiny.decoder("gpt2", add_cross_attention=True),
    ).eval()
    model.generation_config.decoder_start_token_id = tiny.BOS
    images, tokenizer = transformers.ViTImageProcessorPil(), tiny.tokenizer(None)
    output = model.generate(**images(PIL.Image.open(io.BytesIO(PNG)), return_tensors="pt"), **SHORT)
    with (
        engine_for(tiny.save(tmp_path, model, images, tokenizer)) as engine,
        client_for(engine) as client,
    ):
        response = client.post("/invocations", json={"inputs": ENCODED, "prompt": "Why?", **SHORT})
    assert response.json() == [
        {"generated_text": tokenizer.decode(output[0], skip_special_tokens=True)}
    ]
    assert "not given the prompt" in response.headers["x-moorage-notice"]
