"""Adapters as tutorials make them, merged and then compared with what PEFT computes."""

import json
import tracemalloc

import numpy
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from moorage.artifact import stored_tensors
from moorage.artifact.merge import LoraMerge
from moorage.core.requests import Generate, Sampling
from moorage.engines.vllm.merged import merged_model
from support import tiny, tuning
from support.running import engine_for, ids_of, plan_for, refusal, together

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BOTH = ["embed_tokens", "lm_head"]
# PEFT's options, and whether a tied base stays tied.
RECIPES = {
    "frozen": ({}, True),
    "saved": ({"modules_to_save": BOTH}, False),
    "saved head": ({"modules_to_save": ["lm_head", "norm"]}, False),
    "saved table": ({"modules_to_save": ["embed_tokens"]}, False),
    "saved tied": ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "lora": ({"target_modules": ["q_proj", *BOTH]}, False),
    "lora head": ({"target_modules": ["lm_head"]}, False),
    "lora table": ({"target_modules": ["embed_tokens"]}, False),
    "tokens": ({"trainable_token_indices": [5, 380]}, True),
    "own tokens": ({"trainable_token_indices": {"embed_tokens": [5, 9], "lm_head": [7]}}, False),
}


@pytest.fixture(scope="module", params=[True, False], ids=["tied", "untied"])
def base(request, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("base"), tiny.decoder(tie_word_embeddings=request.param)
    return tiny.save(tiny.save(folder, model, max_shard_size="200KB"), tiny.tokenizer())


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(stored_tensors, "_BLOCK", 5000)


def merged(adapter):
    folder = merged_model(plan_for(adapter).model).folder
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    return model, folder


@pytest.mark.parametrize("rows", [400, 448, 390], ids=["same", "grown", "shrunk"])
@pytest.mark.parametrize("recipe", RECIPES)
@torch.no_grad()
def test_a_merged_model_answers_as_peft_does(base, tmp_path, recipe, rows):
    options, stays_tied = RECIPES[recipe]
    tuned = tuning.save_resized(tmp_path, base, rows, **options)
    was_tied = transformers.AutoConfig.from_pretrained(base).tie_word_embeddings
    model, _ = merged(tmp_path)
    assert model.config.vocab_size == rows
    assert model.config.tie_word_embeddings == (was_tied and stays_tied)
    # PEFT does not save the new rows of an untied table beside the one that has a LoRA.
    is_lost = recipe in ("lora head", "lora table") and not was_tied
    kept = min(rows, tiny.VOCABULARY) if is_lost else rows
    ids = torch.tensor([[0, 5, 9, 380, kept - 1, 7]])
    found, expected = (each(ids).logits[..., :kept] for each in (model, tuned))
    assert torch.allclose(found, expected, atol=2e-4)


def test_the_index_and_the_tokenizer_are_the_merged_models(base, tmp_path):
    tuning.save_resized(tmp_path, base, 401, modules_to_save=BOTH)
    (tmp_path / "chat_template.jinja").unlink()
    _, folder = merged(tmp_path)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shards = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
    assert index["weight_map"] == {key: name for name, shard in shards.items() for key in shard}
    sizes = [tensor.nbytes for shard in shards.values() for tensor in shard.values()]
    assert index["metadata"]["total_size"] == sum(sizes)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert (tokenizer.pad_token_id, tokenizer.chat_template) == (400, tiny.CHAT_TEMPLATE)


@pytest.mark.parametrize("recipe", ["frozen", "saved", "lora", "tokens"])
def test_the_transformers_engine_answers_the_same_without_merging(base, tmp_path, recipe):
    tuned = tuning.save_resized(tmp_path, base, 448, **RECIPES[recipe][0])
    prompt = (0, 5, 380, 400)
    with engine_for(tmp_path) as engine:
        (answer,) = together(engine, [Generate(prompt, Sampling(8), logprobs=0)])
    assert ids_of(answer) == tiny.greedy(tuned, list(prompt), 8)


@torch.no_grad()
def test_a_heads_bias_is_resized_too(tmp_path):
    base = tiny.save_decoder(tmp_path / "base", "phi")
    tuned = tuning.save_resized(tmp_path / "tuned", base, 408, modules_to_save=["lm_head"])
    ids = torch.tensor([[0, 5, 407]])
    assert torch.allclose(merged(tmp_path / "tuned")[0](ids).logits, tuned(ids).logits, atol=2e-4)


def test_a_classifiers_new_head_is_not_merged(tmp_path):
    def classifier(labels):
        config = tiny.decoder(num_labels=labels).config
        return transformers.AutoModelForSequenceClassification.from_config(config)

    base = tiny.save(tmp_path / "base", classifier(2), tiny.tokenizer())
    options = {"task_type": None, "modules_to_save": ["score"]}
    tiny.save_adapter(tmp_path / "tuned", classifier(3), base, **options)
    finding = refusal(LoraMerge.of, plan_for(tmp_path / "tuned").model)
    assert (finding.code, "no decoder" in finding.message) == ("unsupported-adapter", True)


def test_bfloat16_is_rounded_as_torch_rounds_it():
    special = [0.0, 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, float("-inf"), 1e-40]
    numbers = torch.cat([torch.randn(10_000), torch.tensor(special)])
    rounded = stored_tensors.from_float32(numbers.numpy(), "BF16")
    assert numpy.array_equal(stored_tensors.to_float32(rounded), numbers.bfloat16().float())
    nan = numpy.array([0x7FFFFFFF], numpy.uint32).view(numpy.float32)
    assert numpy.isnan(stored_tensors.to_float32(stored_tensors.from_float32(nan, "BF16"))).all()


def test_not_even_one_whole_tensor_is_held_in_memory(tmp_path):
    base = tiny.save(tmp_path / "base", tiny.decoder(vocab_size=40_000).bfloat16())
    tuning.save_resized(tmp_path / "tuned", tiny.save(base, tiny.tokenizer()), 40_008)
    model = plan_for(tmp_path / "tuned").model
    tracemalloc.start()
    folder = merged_model(model).folder
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    head = load_file(folder / "model.safetensors")["lm_head.weight"]
    assert (head.dtype, len(head)) == (torch.bfloat16, 40_008)
    assert peak < head.nbytes / 4


@pytest.mark.parametrize(
    ("name", "tensor", "code", "said"),
    [
        ("model.layers.0.self_attn.q_proj.lora_A.weight", (4, 3), "adapter-mismatch", "[64, 3]"),
        ("model.layers.0.mlp.up_proj.lora_A.weight", (4, 64), "adapter-mismatch", "pair"),
        ("model.norm.weight", (3,), "adapter-mismatch", "model.norm.weight is [64]"),
        ("score.weight", (2, 64), "unsupported-adapter", "no score.weight"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tiny_llama, tmp_path, name, tensor, code, said):
    tiny.save_adapter(tmp_path, tiny.decoder(), tiny_llama)
    file = tmp_path / peft.utils.SAFETENSORS_WEIGHTS_NAME
    save_file(load_file(file) | {f"base_model.model.{name}": torch.ones(tensor)}, file)
    finding = refusal(LoraMerge.of, plan_for(tmp_path).model)
    assert (finding.code, said in finding.message) == (code, True)
