"""Inputs and checkpoints at the edges of what the tasks take."""

import base64

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import real, tiny
from support.running import invoke, served, start_refusal

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def status(client, inputs, **parameters):
    return client.post(
        "/invocations", json={"inputs": inputs, "parameters": parameters}
    ).status_code


def test_a_language_pair_that_t5_lacks_is_refused():
    assert "translation_en_to_fr" in start_refusal(real.T5, task="translation_en_to_es").fix


def test_a_forced_eos_outranks_the_minimum_length(tmp_path):
    sizes = dict.fromkeys(
        ("encoder_layers", "decoder_layers", "encoder_ffn_dim", "decoder_ffn_dim"), 2
    )
    config = transformers.BartConfig(
        vocab_size=tiny.VOCABULARY, d_model=32, forced_eos_token_id=2, **sizes
    )
    with served(
        tiny.save(tmp_path, transformers.BartForConditionalGeneration(config), tiny.tokenizer())
    ) as client:
        (answer,) = invoke(client, "Hi", max_new_tokens=4, min_new_tokens=4, details=True)
        assert answer["details"]["generated_tokens"] == 4
        assert (
            status(client, "Hi", num_beams=2, do_sample=True, temperature=1e-40, max_new_tokens=3)
            == 200
        )
        for beams in (1, 2):
            assert (
                status(client, "Hi", num_beams=beams, suppress_tokens=list(range(tiny.VOCABULARY)))
                == 400
            )


def test_an_encoder_saved_alone_embeds_and_nan_never_does(tmp_path):
    config = transformers.T5Config(vocab_size=tiny.VOCABULARY, d_model=16, d_ff=16, num_layers=1)
    with served(
        tiny.save(tmp_path / "alone", transformers.T5EncoderModel(config), tiny.tokenizer())
    ) as client:
        assert len(invoke(client, "Hi", pool=True)) == 16
    broken = transformers.T5Model(
        transformers.T5Config(vocab_size=tiny.VOCABULARY, d_model=16, d_ff=16, num_layers=1)
    )
    broken.encoder.final_layer_norm.weight.data[0] = float("nan")
    assert (
        start_refusal(tiny.save(tmp_path / "nan", broken, tiny.tokenizer())).code
        == "non-finite-weights"
    )


def test_a_stride_as_wide_as_the_window_is_refused(tmp_path):
    model = transformers.BertForTokenClassification(
        transformers.BertConfig(vocab_size=tiny.VOCABULARY, **SMALL)
    )
    with served(tiny.save(tmp_path, model, tiny.tokenizer())) as client:
        assert status(client, "Anna " * 600, stride=511, aggregation_strategy="simple") == 400
        assert status(client, "Anna " * 600, stride=64, aggregation_strategy="simple") == 200


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_speech_model_needs_no_training_weight_and_refuses_a_click(tmp_path, dtype):
    tiny.save_audio_classifier(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["wav2vec2.masked_spec_embed"]
    save_file(weights, tmp_path / "model.safetensors")
    with served(tmp_path, dtype=dtype) as client:
        sounds = [base64.b64encode(tiny.tone(seconds)).decode() for seconds in (0.5, 0.005)]
        assert [status(client, sound) for sound in sounds] == [200, 400]
