"""What the vLLM engine can run, judged from configs and headers alone."""

from collections.abc import Iterable, Mapping
from typing import Any

from moorage.artifact.configs import read_json
from moorage.artifact.lora import is_plain_lora
from moorage.artifact.model import Adapter
from moorage.planning.plan import GgufPlan, Plan

# The only values of --max-lora-rank.
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_LORA_MODULES = r"(?!.*(lm_head|embed_out)).*"
# Some versions refuse these, and others ignore them.
_UNSUPPORTED_LORA = ("rank_pattern", "alpha_pattern", "modules_to_save")
_GENERATE_ONLY = ("no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "forced_eos_token_id")


def obstacle(plan: Plan | GgufPlan) -> str | None:
    """Completes "vLLM ...", or is None if nothing stands in the way."""
    if isinstance(plan, GgufPlan):
        return "is not given GGUF files here"
    if plan.task.family != "decoder":
        return f"serves text generation here, not {plan.task.name}"
    model, ways = plan.model, plan.options.tensor_parallel or 1
    if plan.options.quantize or "bitsandbytes" in str(model.config.get("quantization_config")):
        return "has no bitsandbytes, which --quantize and its checkpoints need"
    if not divides(model.config, ways):
        return f"cannot divide this model's attention heads among {ways} devices"
    if not all(map(_takes, model.adapters)):
        return "takes only a plain LoRA in safetensors, of rank 512 at most"
    defaults = read_json(model.folder / "generation_config.json")
    beams = ["num_beams"] if defaults.get("num_beams") not in (None, 1) else []
    if wanted := beams + [name for name in _GENERATE_ONLY if defaults.get(name)]:
        return f"has no {wanted[0]}, which the model's generation config asks for"
    return None


def divides(config: Mapping[str, Any], ways: int) -> bool:
    """Query heads are shared out, and key heads are either shared out or copied."""
    heads = config.get("num_attention_heads") or config.get("n_head") or ways
    shared = config.get("num_key_value_heads") or heads
    if not isinstance(heads, int) or not isinstance(shared, int):
        return True
    return heads % ways == 0 and (shared % ways == 0 or ways % shared == 0)


def lora_rank(configs: Iterable[Mapping[str, Any]]) -> int | None:
    """The least that vLLM accepts and that holds every adapter."""
    largest = max(config.get("r", 8) for config in configs)
    return next((rank for rank in _RANKS if rank >= largest), None)


def _takes(adapter: Adapter) -> bool:
    return (
        is_plain_lora(adapter, modules=_LORA_MODULES, unsupported=_UNSUPPORTED_LORA)
        and isinstance(adapter.config.get("r", 8), int)
        and lora_rank([adapter.config]) is not None
    )
