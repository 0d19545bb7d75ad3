"""A summariser with one hook of its own."""

import tarfile

import pytest
import transformers

from support import real, tiny
from support.processes import server_process
from support.scripts import post, with_script

pytestmark = pytest.mark.slow

TEXT = (
    "The town library reopened on Monday after six months of repairs. The roof was replaced and a "
    "new reading room was added for children. The mayor said the work cost less than planned."
)
SUMMARISE = {"HF_TASK": "summarization"}


def archive(folder, source):
    with tarfile.open(folder / "model.tar.gz", "w:gz", dereference=True, compresslevel=0) as tar:
        tar.add(with_script(folder / "model", source, real.T5), ".")
    return folder / "model.tar.gz"


def test_a_stray_self_is_refused_before_any_traffic(tmp_path):
    source = "def predict_fn(self, data):\n    return self.model(data.pop('text1'))\n"
    with server_process(archive(tmp_path, source), env=SUMMARISE, wait=False) as server:
        assert server.exit_status() == 1
    assert "error[hook-signature]" in server.log
    assert "def predict_fn(data, model)" in server.log
    assert "Ready at" not in server.log


def test_the_corrected_hook_gets_a_summariser_that_is_like_a_pipeline(tmp_path):
    source = """
        def predict_fn(data, model):
            text = data.pop("text1")
            ids = model.tokenizer("summarize: " + text, return_tensors="pt")
            by_hand = model.model.generate(**ids, max_new_tokens=12)[0]
            return {
                "one": model(text, max_length=20, min_length=4),
                "two": model([text, text], max_length=20, min_length=4),
                "by_hand": model.tokenizer.decode(by_hand, skip_special_tokens=True),
            }
    """
    with server_process(archive(tmp_path, source), env=SUMMARISE) as server:
        answer = server.client.post("/invocations", json={"text1": TEXT}).json()
        missing = server.client.post("/invocations", json={"text": TEXT})
    assert "library" in answer["one"][0]["summary_text"]
    assert answer["two"] == answer["one"] * 2
    assert "library" in answer["by_hand"]
    assert missing.status_code == 400
    assert "Add 'text1' to the body" in missing.json()["message"]


@pytest.mark.extended
def test_a_script_can_build_the_pipelines_that_transformers_5_removed(tmp_path):
    source = """
        from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, pipeline

        def model_fn(model_dir):
            model = AutoModelForSeq2SeqLM.from_pretrained(model_dir)
            tokenizer = AutoTokenizer.from_pretrained(model_dir)
            return {
                "summary": pipeline("summarization", model=model_dir, max_length=20, min_length=4),
                "german": pipeline("translation_en_to_de", model, tokenizer=tokenizer, device=-1),
                "answer": pipeline("question-answering"),
            }

        def predict_fn(data, model):
            return [
                model["summary"](data["inputs"]),
                model["german"]("The house is small."),
                model["answer"](question="What was replaced?", context=data["inputs"]),
            ]
    """
    with server_process(with_script(tmp_path, source, real.T5)) as server:
        summary, german, answer = server.client.post("/invocations", json={"inputs": TEXT}).json()
    assert "library" in summary[0]["summary_text"]
    assert german == [{"translation_text": "Das Haus ist klein."}]
    assert "roof" in answer["answer"]


@pytest.mark.extended
def test_a_script_keeps_the_names_and_keywords_of_transformers_4(tmp_path):
    source = """
        import numpy as np
        from transformers import AutoModelForVision2Seq, SummarizationPipeline
        from transformers import TextIteratorStreamer, pipeline

        def model_fn(model_dir):
            made = pipeline("summarization", model_dir, local_files_only=True)
            return SummarizationPipeline(made.model, made.tokenizer), pipeline("question-answering")

        def predict_fn(data, models):
            (model, answer), text = models, data["inputs"]
            short = {"max_length": 12, "min_length": 4, "num_beams": 1}
            tokenizer = model.tokenizer
            streamer = TextIteratorStreamer(tokenizer, skip_special_tokens=True)
            padded = tokenizer.encode_plus("a", max_length=9, pad_to_max_length=True)
            return {
                "plain": model(text, **short),
                "array": model(np.array([text]), **short),
                "with_streamer": model(text, streamer=streamer, **short),
                "streamed": "".join(streamer),
                "sizes": [len(padded.input_ids), len(tokenizer.batch_encode_plus(["a"]).input_ids)],
                "answers": answer("What was replaced?", text, topk=2, truncation=True),
            }
    """
    with server_process(with_script(tmp_path, source, real.T5)) as server:
        answer = server.client.post("/invocations", json={"inputs": TEXT}).json()
    assert answer["plain"] == answer["array"] == answer["with_streamer"]
    assert answer["streamed"].strip() == answer["plain"][0]["summary_text"]
    assert (answer["sizes"], len(answer["answers"])) == ([9, 1], 2)


@pytest.mark.extended
def test_a_scripts_own_pipelines_hear_without_ffmpeg_and_blame_a_long_text(tmp_path):
    source = """
        from transformers import pipeline

        def model_fn(model_dir):
            return (
                pipeline("automatic-speech-recognition", "openai/whisper-tiny", max_new_tokens=3),
                pipeline("text-classification", model_dir),
            )

        def predict_fn(data, models):
            return models[isinstance(data["inputs"], str)](data["inputs"])
    """
    with server_process(with_script(tmp_path, source, real.SENTIMENT)) as server:
        assert "text" in post(server.client, tiny.tone(1), "audio/wav").json()
        long = post(server.client, "good " * 900, "text/plain")
    assert (long.status_code, "truncation=True" in long.text) == (400, True)


@pytest.mark.extended
def test_a_script_can_build_a_captioner_that_has_no_processor(tmp_path):
    source = """
        from transformers import ViTImageProcessor, pipeline

        def model_fn(model_dir):
            made = pipeline("image-to-text", model_dir)
            images = ViTImageProcessor.from_pretrained(model_dir)
            return made, pipeline("image-to-text", made.model, image_processor=images)

        def predict_fn(data, models):
            one = models[0](data["inputs"], max_new_tokens=3)
            return one, models[1](images=[data["inputs"]] * 2, max_new_tokens=3)
    """
    tokenizer = tiny.tokenizer()
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.ViTConfig(**sizes, image_size=32),
        transformers.GPT2Config(**sizes, vocab_size=len(tokenizer)),
    )
    config.decoder_start_token_id, config.pad_token_id = 1, 0
    model = transformers.VisionEncoderDecoderModel(config)
    tiny.save(str(tmp_path), model, tokenizer, transformers.ViTImageProcessor(size=32))
    with server_process(with_script(tmp_path, source)) as server:
        one, two = post(server.client, tiny.picture(), "image/png").json()
    assert (list(one[0]), two) == (["generated_text"], [one, one])
