"""What the OpenVINO engine can run, judged from configs and headers alone."""

from typing import Any

from moorage.artifact.lora import is_plain_lora
from moorage.artifact.model import GgufModel, Model
from moorage.catalog.ggml import FILE_TYPES
from moorage.planning.plan import GgufPlan, Plan

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "granite")
_ROPE_TYPES = ("default", "linear", "llama3")
_GGUF_ARCHITECTURES = ("llama", "qwen2", "qwen3")
# Its reader rounds the K types again, or widens them, and so changes the model or its size.
_GGUF_TYPES = ("F32", "F16", "Q4_0", "Q8_0")
_GGUF_SPLITTERS = ("gpt-2", "smollm", "llama-bpe", "qwen2")


def obstacle(plan: Plan | GgufPlan) -> str | None:
    """Completes "OpenVINO ...", or is None if nothing stands in the way."""
    if plan.task.family != "decoder":
        return f"serves text generation, not {plan.task.name}"
    if plan.options.quantize == "nf4":
        return "has int8, but no nf4"
    if plan.options.dtype == "float16":
        return "has no float16 arithmetic on a CPU"
    if isinstance(plan, GgufPlan):
        return _in_gguf(plan.model)
    return _in_config(plan) or _in_adapters(plan.model)


def _in_config(plan: Plan) -> str | None:
    config = plan.model.config
    kind = config.get("model_type")
    if kind not in MODEL_TYPES:
        return f"runs {', '.join(MODEL_TYPES)} here, not {kind}"
    if "auto_map" in config and plan.options.trust_remote_code:
        return "runs no remote code"
    if "quantization_config" in config:
        return "reads no quantised checkpoint"
    if not plan.model.weights.parameters:
        return "reads safetensors, not pickles"
    rope: Any = config.get("rope_parameters") or config.get("rope_scaling") or {}
    scaling = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else rope
    if scaling not in _ROPE_TYPES:
        return f"has no {scaling} position scaling here"
    if config.get("hidden_act", "silu") != "silu":
        return f"has no {config['hidden_act']} activation here"
    slides = kind == "mistral" or config.get("use_sliding_window")
    window = config.get("sliding_window", 4096) if slides else None
    context = plan.options.max_context or config.get("max_position_embeddings")
    if isinstance(window, int) and not (isinstance(context, int) and context <= window):
        return f"has no sliding window here, so it needs --max-context {window}"
    return None


def _in_adapters(model: Model) -> str | None:
    if any(adapter.name != model.default_adapter for adapter in model.adapters):
        return "cannot change adapters between requests"
    unsupported = ("alpha_pattern", "fan_in_fan_out")
    plain = (is_plain_lora(a, modules=".*_proj", unsupported=unsupported) for a in model.adapters)
    return None if all(plain) else "merges only a plain LoRA in safetensors"


def _in_gguf(model: GgufModel) -> str | None:
    header = model.header
    if header.architecture not in _GGUF_ARCHITECTURES or header.number("{}.expert_count"):
        return f"reads GGUF files of dense {', '.join(_GGUF_ARCHITECTURES)} models only"
    if model.adapters or model.parts[1:]:
        return "reads neither GGUF adapters nor split files"
    if FILE_TYPES.get(header.number("general.file_type")) not in _GGUF_TYPES:
        return f"keeps only {', '.join(_GGUF_TYPES)} weights as they are"
    scaling = header.keys.get(f"{header.architecture}.rope.scaling.type", "none")
    if scaling != "none" or header.has_rope_factors:
        return "ignores a GGUF file's position scaling"
    spelling = header.keys.get("tokenizer.ggml.model"), header.keys.get("tokenizer.ggml.pre")
    if spelling[0] != "gpt2" or spelling[1] not in _GGUF_SPLITTERS:
        return "lacks this file's tokenizer"
    return None
