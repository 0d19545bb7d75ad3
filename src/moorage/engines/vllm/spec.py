"""vLLM runs decoders from checkpoints, and is preferred on a GPU."""

import shutil
from collections.abc import Iterable, Mapping
from typing import Any

from moorage.artifact.configs import read_json
from moorage.artifact.lora import is_mergeable, is_plain_lora, saved_vocabulary_size
from moorage.artifact.model import Adapter, Model
from moorage.core.options import ModelOptions
from moorage.engines.protocol import ServerEngine
from moorage.engines.spec import TEXT_FIELDS, ServerSpec
from moorage.planning.machine import Host
from moorage.planning.plan import GgufPlan, Plan

# These fields are sent as they are, under the same names.
SAMPLING_FIELDS = ("temperature", "top_p", "min_p")
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
# vLLM's sampler has tables of these sizes.
_MAX_BIASES, _MAX_EOS_TOKENS = 1024, 120
# The only values of --max-lora-rank.
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_LORA_MODULES = r"(?!.*(lm_head|embed_out)).*"
# Some versions refuse these, and others ignore them.
_UNSUPPORTED_LORA = ("rank_pattern", "alpha_pattern", "modules_to_save")
_UNSUPPORTED_DEFAULTS = (
    "no_repeat_ngram_size",
    "bad_words_ids",
    "suppress_tokens",
    "forced_eos_token_id",
)


class VllmSpec(ServerSpec):
    name, title = "vllm", "vLLM"
    own_options = ("vllm", "tensor_parallel")
    preferred_on = "GPU"
    takes_draft = True
    request_fields = TEXT_FIELDS | {
        *("do_sample", "top_k", "seed", *SAMPLING_FIELDS, *PENALTIES, "logit_bias"),
        *("min_new_tokens", "min_length", "ignore_eos", "logprobs", "grammar"),
        *("source_language", "target_language"),
    }
    # It has no lock groups: it is deployed only in an image of its own, which takes no package.
    module = package = "vllm"

    def unsupported_reason(self, plan: Plan | GgufPlan, host: Host) -> str | None:
        assert isinstance(plan, Plan)
        if plan.task.family != "decoder":
            return f"serves text generation here, not {plan.task.name}"
        model, ways = plan.model, plan.options.tensor_parallel or 1
        if plan.options.quantize or "bitsandbytes" in str(model.config.get("quantization_config")):
            return "has no bitsandbytes, which --quantize and its checkpoints need"
        if not divides(model.config, ways):
            return f"cannot divide this model's attention heads among {ways} devices"
        if not all(map(_supports_adapter, model.adapters)) and not needs_merging(model):
            return (
                "takes only a plain LoRA in safetensors, of rank 512 at most, and merges one "
                "that also changes other weights only if it is alone, unnamed and unquantised"
            )
        if plan.draft and (reason := _unsupported_draft(model, plan.draft.model, ways)):
            return reason
        defaults = read_json(model.folder / "generation_config.json")
        beams = ["num_beams"] if defaults.get("num_beams") not in (None, 1) else []
        if wanted := beams + [name for name in _UNSUPPORTED_DEFAULTS if defaults.get(name)]:
            return f"has no {wanted[0]}, which the model's generation config asks for"
        return None

    def discouraged_reason(self, plan: Plan | GgufPlan, host: Host) -> str | None:
        assert isinstance(plan, Plan)
        merges = needs_merging(plan.model)
        return "would have to merge the adapter, as --engine vllm does" if merges else None

    def is_installed(self, options: ModelOptions) -> bool:
        return bool(options.vllm or super().is_installed(options) or shutil.which("vllm"))

    def unsupported_fields(self, used: Mapping[str, Any]) -> list[str]:
        biases, eos_tokens = len(used.get("logit_bias", ())), len(used.get("eos_token_id", ()))
        limits = {
            "a temperature above 2": used.get("temperature", 0) > 2,
            f"a logit_bias for more than {_MAX_BIASES} tokens": biases > _MAX_BIASES,
            f"more than {_MAX_EOS_TOKENS} end tokens": eos_tokens > _MAX_EOS_TOKENS,
        }
        return super().unsupported_fields(used) + [name for name, over in limits.items() if over]

    def load(self, plan: Plan) -> ServerEngine[Plan]:
        from moorage.engines.vllm.engine import VllmEngine

        return VllmEngine(plan)


def divides(config: Mapping[str, Any], ways: int) -> bool:
    """Whether tensor parallelism can split the query heads, and split or copy the key heads."""
    heads = config.get("num_attention_heads") or config.get("n_head") or ways
    kv_heads = config.get("num_key_value_heads") or heads
    if not isinstance(heads, int) or not isinstance(kv_heads, int):
        return True
    return heads % ways == 0 and (kv_heads % ways == 0 or ways % kv_heads == 0)


def lora_rank(configs: Iterable[Mapping[str, Any]]) -> int | None:
    """The least --max-lora-rank that holds every adapter."""
    largest = max(config.get("r", 8) for config in configs)
    return next((rank for rank in _LORA_RANKS if rank >= largest), None)


def needs_merging(model: Model) -> bool:
    """Whether vLLM is given a merged copy, for the one adapter that it cannot load itself."""
    if len(model.adapters) != 1 or not model.default_adapter:
        return False
    (adapter,) = model.adapters
    is_plain_base = bool(model.weights.parameters) and "quantization_config" not in model.config
    return is_plain_base and is_mergeable(adapter) and not _supports_adapter(adapter)


def _unsupported_draft(model: Model, draft: Model, ways: int) -> str | None:
    merged = (model.adapters[0].tensors or {}) if needs_merging(model) else {}
    size = saved_vocabulary_size(merged) or model.config.get("vocab_size")
    if size != (drafted := draft.config.get("vocab_size")):
        return f"needs a draft model with the same vocab_size, {size}, and this one has {drafted}"
    if not divides(draft.config, ways):
        return f"cannot divide the draft model's attention heads among {ways} devices"
    if read_json(model.folder / "generation_config.json").get("min_p"):
        return "has no min_p with a draft model, and the model's generation config asks for it"
    return None


def _supports_adapter(adapter: Adapter) -> bool:
    return (
        is_plain_lora(adapter, modules=_LORA_MODULES, unsupported=_UNSUPPORTED_LORA)
        and isinstance(adapter.config.get("r", 8), int)
        and lora_rank([adapter.config]) is not None
    )


SPEC = VllmSpec()
