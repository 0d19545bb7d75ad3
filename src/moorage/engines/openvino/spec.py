"""OpenVINO runs common decoders, and is the fastest engine on an x86 CPU."""

from collections.abc import Mapping
from typing import Any

from moorage.artifact.lora import is_plain_lora
from moorage.artifact.model import GgufModel, Model
from moorage.catalog.ggml import FILE_TYPES
from moorage.engines.protocol import WorkerEngine
from moorage.engines.spec import TEXT_FIELDS, WorkerSpec
from moorage.planning.machine import Host
from moorage.planning.plan import GgufPlan, Plan

# These fields are set as they are, under the same names.
SAMPLING_FIELDS = ("temperature", "top_p", "min_p")
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "granite")
_ROPE_TYPES = ("default", "linear", "llama3")
_GGUF_ARCHITECTURES = ("llama", "qwen2", "qwen3")
# Its reader rounds the K types again, or widens them, and so changes the model or its size.
_GGUF_TYPES = ("F32", "F16", "Q4_0", "Q8_0")
_GGUF_PRE_TOKENIZERS = ("gpt-2", "smollm", "llama-bpe", "qwen2")


class OpenVinoSpec(WorkerSpec):
    name, title = "openvino", "OpenVINO"
    formats = ("checkpoint", "gguf")
    cpu_only = True
    preferred_on = "CPU"
    # The pipeline has presence and frequency penalties too, but it adds them to a negative
    # score, which makes a repeat likelier.
    request_fields = TEXT_FIELDS | {
        *("do_sample", "top_k", "seed", *SAMPLING_FIELDS, "repetition_penalty"),
        *("min_new_tokens", "min_length", "ignore_eos", "logprobs", "grammar"),
        *("source_language", "target_language"),
    }
    falls_back_per_request = True
    module, package = "openvino_genai", "openvino-genai"
    holds_gil = True
    # transformers only tokenises here, and would spend seconds and memory on torch.
    blocked_modules = ("torch",)

    def unsupported_reason(self, plan: Plan | GgufPlan, host: Host) -> str | None:
        if plan.options.dtype == "bfloat16" and not host.cpu_has_bfloat16:
            return "has no bfloat16 arithmetic on this CPU"
        if plan.task.family != "decoder":
            return f"serves text generation, not {plan.task.name}"
        if plan.options.quantize == "nf4":
            return "has int8, but no nf4"
        if plan.options.dtype == "float16":
            return "has no float16 arithmetic on a CPU"
        if isinstance(plan, GgufPlan):
            return _unsupported_gguf(plan.model)
        return _unsupported_config(plan) or _unsupported_adapters(plan.model)

    def discouraged_reason(self, plan: Plan | GgufPlan, host: Host) -> str | None:
        if plan.model.adapters:
            return "would have to merge the adapter, as --engine openvino does"
        if not host.is_x86:
            return "is measured only on x86-64"
        # It lays the weights out anew while the file's are still mapped.
        if 2 * self.memory_needed(plan, host.cpu_has_bfloat16) > host.memory:
            return "needs room for the weights twice while it loads"
        return None

    @property
    def install_advice(self) -> str:
        return f"the openvino extra would be faster: pip install {self.package}"

    def lock_groups(self, *, quantized: bool = False) -> tuple[str, ...]:
        return ("tokenizing", "openvino")

    def unsupported_fields(self, used: Mapping[str, Any]) -> list[str]:
        # It gives the chosen token's logprob, but no alternatives.
        return super().unsupported_fields(used) + ["top_logprobs"] * bool(used.get("logprobs"))

    def load(self, plan: Plan | GgufPlan) -> WorkerEngine[Plan | GgufPlan]:
        from moorage.engines.openvino.engine import OpenVinoEngine

        return OpenVinoEngine(plan)


def _unsupported_config(plan: Plan) -> str | None:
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


def _unsupported_adapters(model: Model) -> str | None:
    if any(adapter.name != model.default_adapter for adapter in model.adapters):
        return "cannot change adapters between requests"
    unsupported = ("alpha_pattern", "fan_in_fan_out")
    plain = (is_plain_lora(a, modules=".*_proj", unsupported=unsupported) for a in model.adapters)
    return None if all(plain) else "merges only a plain LoRA in safetensors"


def _unsupported_gguf(model: GgufModel) -> str | None:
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
    tokenizer, pre_tokenizer = (header.keys.get(f"tokenizer.ggml.{k}") for k in ("model", "pre"))
    if tokenizer != "gpt2" or pre_tokenizer not in _GGUF_PRE_TOKENIZERS:
        return "lacks this file's tokenizer"
    return None


SPEC = OpenVinoSpec()
