"""The merge and the KV size, compared with what PEFT and transformers compute."""

import numpy
import peft
import pytest
import torch

from moorage.artifact.lora import change_to_base, is_plain_lora, unmergeable_reason
from moorage.artifact.merge import LoraMerge, UnmergeableError
from moorage.artifact.model import Adapter
from moorage.artifact.reader import ModelReader
from moorage.artifact.stored_tensors import StoredTensor, open_safetensors
from moorage.planning.placement import kv_values_per_token
from support import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = torch.arange(3, 12)[None]


def trained(folder, model_type="llama", **settings):
    """An adapter whose matrices have moved from where they began."""
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", **settings)
    model = peft.get_peft_model(tiny.decoder(model_type), config)
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=False)
    files = ModelReader().model(str(folder))
    weights = folder / files.adapter_weights_name
    return Adapter("tuned", folder, files.adapter_config, weights, files.adapter_tensors)


def stored(tensor):
    data = tensor.numpy().tobytes()
    return StoredTensor("F32", tuple(tensor.shape), len(data), lambda start, end: data[start:end])


@torch.no_grad()
def merge_matches_peft(adapter, model_type="llama"):
    """The LoRA matrices are merged even if the config rules that out, to see what would happen."""
    expected = peft.PeftModel.from_pretrained(tiny.decoder(model_type), adapter.folder)(TOKENS)
    merged = tiny.decoder(model_type)
    weights = merged.state_dict()
    base = {name: stored(tensor) for name, tensor in weights.items()}
    config = adapter.config | {"init_lora_weights": True, "use_dora": False}
    matrices = {k: v for k, v in open_safetensors(adapter.weights).items() if len(v.shape) == 2}
    for name, tensor in LoraMerge({}, base, config, matrices).tensors.items():
        weights[name].copy_(torch.from_numpy(numpy.concatenate([*tensor.blocks()])))
    return torch.allclose(merged(TOKENS).logits, expected.logits, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "mergeable"),
    [
        ({}, True),
        ({"use_rslora": True}, True),
        ({"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}}, True),
        ({"init_lora_weights": "gaussian"}, True),
        ({"init_lora_weights": "eva"}, True),
        ({"init_lora_weights": "orthogonal"}, True),
        ({"init_lora_weights": "mica"}, True),
        ({"init_lora_weights": "nora"}, True),
        ({"init_lora_weights": "pissa"}, False),
        ({"init_lora_weights": "OLoRA"}, False),
        ({"use_dora": True}, False),
        ({"lora_bias": True}, False),
    ],
    ids=str,
)
def test_an_adapter_is_mergeable_exactly_if_the_merge_answers_as_peft(
    tmp_path, settings, mergeable
):
    adapter = trained(tmp_path, **settings)
    assert (is_plain_lora(adapter), merge_matches_peft(adapter)) == (mergeable, mergeable)


def test_transposed_weights_are_merged_as_peft_does(tmp_path):
    assert merge_matches_peft(trained(tmp_path, "gpt2"), "gpt2")


@pytest.mark.parametrize("method", ["astra", "corda", "loftq", "pissa_niter_4", "not_known_yet"])
def test_other_initialisations_are_taken_to_change_the_base(method):
    config = {"peft_type": "LORA", "init_lora_weights": method}
    assert method in change_to_base(config)
    assert unmergeable_reason(config, None) == "only a plain LoRA is merged"


def test_an_engine_can_narrow_the_definition(tmp_path):
    adapter = trained(tmp_path, alpha_pattern={"v_proj": 3})
    assert is_plain_lora(adapter, modules=".*_proj", unsupported=["rank_pattern"])
    assert not is_plain_lora(adapter, modules=".*q_proj")
    assert not is_plain_lora(adapter, unsupported=["alpha_pattern"])


def test_the_merge_itself_refuses_a_variant(tmp_path):
    adapter = trained(tmp_path, lora_bias=True)
    with pytest.raises(UnmergeableError, match=r"lora_B\.bias"):
        LoraMerge({}, {}, adapter.config, open_safetensors(adapter.weights))


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gpt_bigcode"])
@torch.no_grad()
def test_the_kv_size_is_that_of_the_real_cache(model_type):
    model = tiny.decoder(model_type)
    layers = model(TOKENS, use_cache=True).past_key_values.layers
    values = sum(layer.keys.numel() + layer.values.numel() for layer in layers)
    assert kv_values_per_token(model.config.to_dict()) * TOKENS.numel() == values
