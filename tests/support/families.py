"""The model families that are tested. `scripts/docs.py` makes the docs' table from this list."""

from typing import NamedTuple


class Family(NamedTuple):
    name: str
    model_type: str
    # What it has besides full attention.
    features: str = ""
    # How the tiny model's config differs from `tiny.SHAPE`.
    changes: dict | None = None
    # If it is served by batched generate, the reason that the engine gives.
    fallback: str | None = None


def longrope(trained):
    factors = {"short_factor": [1.0, 1.1] * 4, "long_factor": [2.0, 3.0, 5.0, 8.0] * 2}
    length = {"original_max_position_embeddings": trained}
    return length | {
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4} | factors | length
    }


_WINDOW = {"sliding_window": 16}
_MIXED = _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
# With a tied head, a random Gemma only repeats its last token.
_GEMMA = _MIXED | {"query_pre_attn_scalar": 16, "tie_word_embeddings": False}
_GRANITE = {"attention_multiplier": 0.4, "logits_scaling": 3.0, "residual_multiplier": 0.7}
_CHUNKED = {"attention_chunk_size": 16, "no_rope_layers": [1, 0], "intermediate_size_mlp": 96}
_HYBRID = "has layers other than attention"

TEXT = (
    Family("Llama 2 and 3, SmolLM2", "llama"),
    Family(
        "Llama 4, with `--max-context 8191` or less",
        "llama4_text",
        "Chunked attention",
        _CHUNKED | _EXPERTS,
    ),
    Family("Mistral", "mistral", "Sliding window", _WINDOW),
    Family("Mixtral", "mixtral", "Experts", _EXPERTS),
    Family("Qwen2 and Qwen2.5", "qwen2"),
    Family("Qwen3", "qwen3"),
    Family(
        "Qwen3 MoE",
        "qwen3_moe",
        "Experts",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
    Family("Gemma", "gemma"),
    Family(
        "Gemma 2",
        "gemma2",
        "Mixed windows, capped scores",
        _GEMMA | {"attn_logit_softcapping": 2.0},
    ),
    Family("Gemma 3", "gemma3_text", "Mixed windows", _GEMMA),
    Family("gpt-oss", "gpt_oss", "Mixed windows, sinks, experts", _MIXED | _EXPERTS),
    Family("Phi-2", "phi"),
    # The test's prompts lie on both sides of this length, and one answer crosses it.
    Family("Phi-3 and Phi-4", "phi3", "Sliding window, LongRoPE", _WINDOW | longrope(50)),
    Family("Granite", "granite", changes=_GRANITE),
    Family("OLMo 2", "olmo2"),
    Family("OLMo 3", "olmo3", "Mixed windows", _MIXED),
    Family("Command R7B", "cohere2", "Mixed windows", _MIXED),
    Family("SmolLM3", "smollm3", "Layers without RoPE", {"no_rope_layers": [1, 0]}),
    Family("GPT-2", "gpt2", changes={"scale_attn_by_inverse_layer_idx": True}),
    Family("LFM2", "lfm2", "Convolutions", {"layer_types": ["conv", "full_attention"]}, _HYBRID),
    Family(
        "BLOOM",
        "bloom",
        "ALiBi",
        fallback="does not use transformers' attention interface in every layer",
    ),
)
# `vision.BUILDERS` makes these.
VISION = (
    Family("LLaVA", "llava"),
    Family("LLaVA-NeXT", "llava_next", "Tiled pictures"),
    Family("SmolVLM, Idefics3", "idefics3", "Tiled pictures"),
    Family("Gemma 3", "gemma3", "Mixed windows, pictures that attend in both directions"),
    Family("Qwen2.5-VL", "qwen2_5_vl", "M-RoPE"),
    Family("Qwen3-VL", "qwen3_vl", "M-RoPE, deepstack"),
    Family("Qwen3.5", "qwen3_5", "Linear attention", fallback=_HYBRID),
)
