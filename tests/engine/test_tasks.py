"""Each task over HTTP, against what transformers itself answers."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import soundfile
import torch
import transformers

from support import real, tiny
from support.processes import metric
from support.running import invoke, served
from support.tiny import tone

ARTICLE = (
    "The town library reopened on Monday after six months of repairs. The roof was replaced and "
    "a new reading room was added for children. The mayor said the work cost less than planned."
)
HOUSE = "The house is small."
ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.fixture(scope="module")
def translator():
    with served(real.T5, task="translation_en_to_de") as client:
        yield client


def close(value):
    """Any JSON value, with its numbers approximate."""
    if isinstance(value, dict):
        return {key: close(each) for key, each in value.items()}
    if isinstance(value, list):
        return [close(each) for each in value]
    return (
        pytest.approx(float(value), abs=2e-4) if isinstance(value, float | np.floating) else value
    )


def was_batched(client):
    return metric(client, "moorage_batch_size_sum") > metric(client, "moorage_batch_size_count")


def test_summarization_uses_the_configs_prefix_and_beams_and_is_batched():
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(real.T5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(real.T5)
    options = dict(model.config.task_specific_params["summarization"], max_length=24, min_length=5)
    prefix, texts = options.pop("prefix"), [ARTICLE, ARTICLE[:100]]
    outputs = [
        model.generate(**tokenizer(prefix + t, return_tensors="pt"), **options) for t in texts
    ]
    with served(real.T5, task="summarization", dtype="float32") as client:
        assert invoke(client, texts, max_length=24, min_length=5) == [
            {
                "summary_text": tokenizer.decode(
                    o[0], skip_special_tokens=True, clean_up_tokenization_spaces=False
                )
            }
            for o in outputs
        ]
        assert was_batched(client)
        three = invoke(client, ARTICLE, max_new_tokens=12, num_return_sequences=3)
        assert len({entry["summary_text"] for entry in three}) == 3
        streamed = client.post(
            "/invocations",
            json={"inputs": ARTICLE, "stream": True, "parameters": {"max_new_tokens": 12}},
        )
        assert (
            json.loads(streamed.text.split("data:")[-1])["generated_text"]
            == three[0]["summary_text"]
        )


def test_an_encoder_decoder_without_a_task_takes_its_prefix_from_the_input():
    with served(real.T5) as client:
        answer = invoke(client, "translate English to French: The house is small.")
    assert answer == [{"generated_text": "La maison est petite."}]


def test_translation_and_a_prefix_that_replaces_the_tasks(translator):
    assert invoke(translator, HOUSE) == [{"translation_text": "Das Haus ist klein."}]
    french = invoke(translator, HOUSE, prefix="translate English to French: ")
    assert french == [{"translation_text": "La maison est petite."}]


def test_a_beam_search_stops_in_every_beam_and_refuses_a_grammar(translator):
    beams = invoke(translator, HOUSE, num_return_sequences=3, stop=[" ist"])
    assert [" ist" in beam["translation_text"] for beam in beams] == [False] * 3
    body = {"inputs": "Hi", "parameters": {"grammar": {"type": "regex", "value": "Ja"}}}
    assert translator.post("/invocations", json=body).status_code == 400


def test_embeddings_are_pooled_as_the_model_says():
    texts = ["A boat is in the harbour.", "A ship lies in port, tied to the quay.", "Tax law"]
    model = transformers.AutoModel.from_pretrained(real.EMBEDDER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(real.EMBEDDER)
    hidden = [model(**tokenizer(t, return_tensors="pt")).last_hidden_state.detach() for t in texts]
    expected = [torch.nn.functional.normalize(h.mean(1))[0].tolist() for h in hidden]
    with served(real.EMBEDDER) as client:
        official = openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="none")
        answer = official.embeddings.create(model=real.EMBEDDER, input=texts)
        assert [item.embedding for item in answer.data] == close(expected)
        assert answer.usage.prompt_tokens == sum(h.shape[1] for h in hidden)
        assert was_batched(client)
        assert invoke(client, texts[2]) == close(hidden[2].tolist())
        near, far = invoke(client, {"source_sentence": texts[0], "sentences": texts[1:]})
        assert near > far + 0.3
        too_long = client.post("/v1/embeddings", json={"input": "a " * 600})
        assert (too_long.status_code, "602" in too_long.text, "512" in too_long.text) == (
            400,
            True,
            True,
        )
        chat = client.post(
            "/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}]}
        )
        assert chat.json()["error"]["code"] == "unsupported-request"


def test_separate_requests_are_batched_and_a_bad_one_fails_alone():
    texts = ["I love this film.", "The food was cold, late and dull."] * 8
    expected = transformers.pipeline("text-classification", real.SENTIMENT)(texts)
    with served(real.SENTIMENT) as client, ThreadPoolExecutor(17) as pool:
        bad, *good = pool.map(
            lambda t: client.post("/invocations", json={"inputs": t}), ["a " * 600, *texts]
        )
        assert [response.json()[0] for response in good] == close(expected)
        assert (bad.status_code, bad.json()["problem"]) == (400, "context-exceeded")
        assert was_batched(client)
        assert invoke(client, "a " * 600, truncation=True)[0]["label"]
        assert len(invoke(client, texts[0], top_k=None)) == 2
        assert (
            "Did you mean 'top_k'"
            in client.post("/invocations", json={"inputs": "a", "parameters": {"topk": 1}}).text
        )


@pytest.mark.parametrize(
    ("task", "auto", "inputs", "parameters"),
    [
        ("fill-mask", "MaskedLM", ["The <mask> is", "<mask> of it, and more"], {"top_k": 2}),
        ("token-classification", "TokenClassification", ["a b", "the name of it"], {}),
        (
            "zero-shot-classification",
            "SequenceClassification",
            ["a", "the name"],
            {"candidate_labels": ["x", "y"]},
        ),
    ],
)
def test_text_pipelines_answer_as_transformers_does(tmp_path, task, auto, inputs, parameters):
    config = transformers.BertConfig(vocab_size=tiny.VOCABULARY, initializer_range=0.5, **ENCODER)
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(config)
    pipeline = transformers.pipeline(task, tiny.save(str(tmp_path), model, tiny.tokenizer()))
    with served(tmp_path, task=task) as client:
        for value in (inputs, inputs[:1], inputs[0]):
            assert invoke(client, value, **parameters) == close(pipeline(value, **parameters))


def test_question_answering_reads_a_context_longer_than_the_model():
    context = "The weather was mild all year. " * 120 + "Anna is a baker and lives in Lisbon."
    with served("distilbert/distilbert-base-cased-distilled-squad") as client:
        answer = invoke(client, {"question": "Where does Anna live?", "context": context})
    assert answer["answer"] == context[answer["start"] : answer["end"]] == "Lisbon"


@pytest.mark.parametrize(
    ("task", "config", "auto", "images", "parameters"),
    [
        ("image-classification", "ViT", "ForImageClassification", "ViT", {}),
        ("object-detection", "Yolos", "ForObjectDetection", "Yolos", {"threshold": 0.0}),
        ("image-feature-extraction", "ViT", "", "ViT", {"pool": True}),
    ],
)
def test_image_pipelines_answer_as_transformers_does(
    tmp_path, task, config, auto, images, parameters
):
    model = getattr(transformers, f"AutoModel{auto}").from_config(
        getattr(transformers, f"{config}Config")(**ENCODER)
    )
    tiny.save(tmp_path, model, getattr(transformers, f"{images}ImageProcessorPil")())
    pipeline = transformers.pipeline(task, str(tmp_path))
    encoded = [base64.b64encode(tiny.picture(colour)).decode() for colour in ("red", "blue")]
    (tmp_path / "local.png").write_bytes(tiny.picture())
    with served(tmp_path) as client:
        assert invoke(client, encoded, **parameters) == close(
            [pipeline(e, **parameters) for e in encoded]
        )
        raw = client.post(
            "/invocations", content=tiny.picture(), headers={"Content-Type": "image/png"}
        )
        assert raw.json() == close(pipeline(encoded[0]))
        local = client.post("/invocations", json={"inputs": str(tmp_path / "local.png")})
        assert (local.status_code, local.json()["problem"]) == (400, "invalid-image")


def test_audio_is_mixed_down_and_resampled(tmp_path):
    config = transformers.ASTConfig(
        num_mel_bins=32, max_length=64, initializer_range=0.3, **ENCODER
    )
    extractor = transformers.ASTFeatureExtractor(num_mel_bins=32, max_length=64)
    tiny.save(tmp_path, transformers.ASTForAudioClassification(config), extractor)
    samples = soundfile.read(io.BytesIO(tone(1)), dtype="float32")[0]
    expected = transformers.pipeline("audio-classification", str(tmp_path))(samples)
    with served(tmp_path) as client:
        assert invoke(client, base64.b64encode(tone(1)).decode()) == close(expected)
        other = invoke(client, base64.b64encode(tone(1, 44_100, 2, "FLAC")).decode())
    assert other[0]["label"] == expected[0]["label"]


def test_speech_is_transcribed_as_transformers_does():
    short = {"generate_kwargs": {"max_new_tokens": 6}}
    pipeline = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny")
    expected = pipeline(soundfile.read(io.BytesIO(tone(2)), dtype="float32")[0], **short)
    with served("openai/whisper-tiny") as client:
        assert invoke(client, base64.b64encode(tone(2)).decode(), **short) == expected
        assert "text" in invoke(client, base64.b64encode(tone(31)).decode(), **short)
        raw = client.post("/invocations", content=b"text", headers={"Content-Type": "audio/wav"})
        assert raw.json()["problem"] == "invalid-audio"


def vilt():
    config = transformers.ViltConfig(
        vocab_size=tiny.VOCABULARY, id2label=dict(enumerate(["yes", "no", "red"])), **ENCODER
    )
    processor = transformers.ViltProcessor(transformers.ViltImageProcessorPil(), tiny.tokenizer())
    return transformers.ViltForQuestionAnswering(config), processor


def blip():
    ids = {"bos_token_id": tiny.BOS, "sep_token_id": tiny.EOS, "pad_token_id": tiny.PAD}
    text = ENCODER | ids | {"vocab_size": tiny.VOCABULARY, "encoder_hidden_size": 32}
    config = transformers.BlipConfig(text_config=text, vision_config=ENCODER)
    processor = transformers.BlipProcessor(transformers.BlipImageProcessorPil(), tiny.tokenizer())
    return transformers.BlipForQuestionAnswering(config), processor


@pytest.mark.parametrize(
    ("make", "keys", "count"), [(vilt, ["score", "answer"], 2), (blip, ["answer"], 1)]
)
def test_a_question_about_a_picture_gets_the_old_pipelines_shape(tmp_path, make, keys, count):
    torch.manual_seed(0)
    image = base64.b64encode(tiny.picture()).decode()
    with served(tiny.save(tmp_path, *make())) as client:
        inside = {"inputs": {"image": image, "question": "Which?"}, "parameters": {"top_k": 2}}
        beside = {"inputs": image, "question": "Which?", "top_k": 2}
        for body in (inside, beside):
            answers = client.post("/invocations", json=body).json()
            assert [list(answer) for answer in answers] == [keys] * count
        assert client.post("/invocations", json={"inputs": image}).status_code == 400
