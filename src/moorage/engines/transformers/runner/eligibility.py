"""Decide whether continuous batching computes exactly what the model itself would."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from moorage.core.wording import cause
from moorage.engines.continuous_batching.scheduler import Scheduler, Sequence
from moorage.engines.text.sampler import Array
from moorage.engines.transformers.load import LoadedModel
from moorage.engines.transformers.runner.attention import (
    KVCache,
    KVSamples,
    use_attention,
)
from moorage.engines.transformers.runner.blocked_cache import (
    BLOCK_SIZE,
    BlockedKVCache,
)
from moorage.engines.transformers.runner.contiguous_cache import ContiguousKVCache
from moorage.engines.transformers.runner.fused_llama import FusedLlama, is_packed_llama
from moorage.engines.transformers.runner.model_runner import (
    ForwardFn,
    TransformersRunner,
    model_forward,
)

_UNSUPPORTED_ATTENTION = {
    "softcap": "caps its attention scores",
    "s_aux": "has attention sinks",
    "position_bias": "biases attention by position",
    "alibi": "biases attention by position",
}
_NO_ATTENTION_INTERFACE = "does not use transformers' attention interface in every layer"


class IneligibleError(Exception):
    """Completes the sentence 'This model ...'."""


def check_eligibility(loaded: LoadedModel, probe: list[int]) -> KVSamples:
    """Return a key and a value of each layer, or raise `IneligibleError`."""
    model, context = loaded.model, loaded.context
    _check_config(model, context)
    try:
        samples = _record_kv_samples(model, context)
        _compare_with_plain_forward(model, samples, probe)
        for adapter in loaded.plan.model.adapters:
            # PEFT's copy of an attention layer has a config of its own, which we do not change.
            loaded.adapters.activate(adapter.name)
            if len(_record_kv_samples(model, context)) != len(samples):
                raise IneligibleError(_NO_ATTENTION_INTERFACE)
    except (IneligibleError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise IneligibleError(f"does not run on a shared cache ({cause(error)})") from error
    return samples


def cache_class(samples: KVSamples) -> type[KVCache]:
    """In float32 the blocked cache gains nothing on a Xeon, and slows a single client."""
    suited = all(key.is_cpu and key.dtype == torch.bfloat16 for key, _ in samples)
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return BlockedKVCache if suited and is_x86 else ContiguousKVCache


def fastest_forward(model: Any, samples: KVSamples, probe: list[int]) -> ForwardFn:
    """Use `FusedLlama` only if its logits agree, since transformers may change its Llama."""
    scheduler = Scheduler(
        capacity=BLOCK_SIZE, max_batch=1, prefill_tokens=BLOCK_SIZE, block_size=BLOCK_SIZE
    )
    scheduler.add(Sequence(probe, len(probe)))
    with suppress(AttributeError, RuntimeError, TypeError):
        if is_packed_llama(model):
            forward_fn, cache = FusedLlama(model), cache_class(samples)(samples, BLOCK_SIZE)
            runner = TransformersRunner(forward_fn, cache, None)
            if not _differs(model, probe, runner.execute_model(scheduler.schedule().chunks)[0]):
                return forward_fn
    return model_forward(model)


def _check_config(model: Any, context: int) -> None:
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention"}
    if getattr(model, "_is_stateful", False) or kinds - {"sliding_attention"}:
        raise IneligibleError("has layers other than full attention")
    window = getattr(config, "sliding_window", None)
    if window and window < context and (kinds or not getattr(config, "layer_types", None)):
        raise IneligibleError(_window_reason(window))
    rope = getattr(config, "rope_parameters", None) or {}
    # These two change with the longest sequence of the batch, once it passes the trained length.
    trained = rope.get("original_max_position_embeddings") or 0
    if rope.get("rope_type") == "longrope" and context > trained:
        raise IneligibleError(
            f"changes its rotary embedding past {trained} tokens "
            f"(--max-context {trained} keeps within that)"
        )


def _window_reason(window: int) -> str:
    return f"has a sliding window of {window} tokens (--max-context {window} keeps within it)"


def _record_kv_samples(model: Any, context: int) -> KVSamples:
    samples: KVSamples = []

    def record(
        query: Tensor, key: Tensor, value: Tensor, mask: Any = None, **options: Any
    ) -> Tensor:
        for name, reason in _UNSUPPORTED_ATTENTION.items():
            if options.get(name) is not None:
                raise IneligibleError(reason)
        if (window := options.get("sliding_window")) and window < context:
            raise IneligibleError(_window_reason(window))
        if mask is not None or options.get("attention_mask") is not None:
            raise IneligibleError("makes attention masks of its own")
        samples.append((key, value))
        return value.new_zeros(1, 1, query.shape[1], value.shape[3])

    with use_attention(model.config, record):
        model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=False)
    if not samples:
        raise IneligibleError(_NO_ATTENTION_INTERFACE)
    return samples


def _compare_with_plain_forward(model: Any, samples: KVSamples, probe: list[int]) -> None:
    """Prefill and decode two sequences, and compare each with one plain forward pass."""
    scheduler = Scheduler(
        capacity=2 * BLOCK_SIZE, max_batch=2, prefill_tokens=7, block_size=BLOCK_SIZE
    )
    cache = cache_class(samples)(samples, 2 * BLOCK_SIZE)
    runner = TransformersRunner(model_forward(model), cache, None)
    texts = {Sequence(ids[:-2], len(ids)): ids for ids in (probe[:12], probe[:12][:2:-1])}
    for sequence in texts:
        scheduler.add(sequence)
    while (step := scheduler.schedule()).chunks:
        for copy in step.prefix_copies:
            cache.copy_prefix(copy)
        ready = [chunk for chunk in step.chunks if chunk.needs_logits]
        for chunk, logits in zip(ready, runner.execute_model(step.chunks), strict=True):
            sequence, whole = chunk.sequence, texts[chunk.sequence]
            if len(sequence.tokens) < len(whole):
                sequence.tokens.append(whole[len(sequence.tokens)])
                continue
            scheduler.remove(sequence)
            if _differs(model, whole, logits):
                raise IneligibleError("gives other logits on a shared cache than by itself")


def _differs(model: Any, tokens: list[int], logits: Array) -> bool:
    ids = torch.tensor([tokens], device=model.device)
    expected = model(input_ids=ids, use_cache=False).logits[0, -1].float().cpu()
    # Rounding in 16 bits or fewer moves logits by a few percent; a wrong mask, by far more.
    exact = model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
    error = (torch.from_numpy(logits) - expected).norm()
    return bool(error > (1e-3 if exact else 0.25) * expected.norm())
