"""Decide whether the tuned path computes exactly what the model itself would."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from moorage.core.wording import cause
from moorage.engines.transformers.loaded import Loaded
from moorage.engines.transformers.slots.attention import Cache, Samples, attending
from moorage.engines.transformers.slots.blocks import BLOCK, BlockCache
from moorage.engines.transformers.slots.llama import Llama, is_packed_llama
from moorage.engines.transformers.slots.rows import RowCache
from moorage.engines.transformers.slots.runner import Network, forward, stock
from moorage.engines.transformers.slots.scheduler import Scheduler, Sequence

_OTHER_ATTENTION = {
    "softcap": "caps its attention scores",
    "s_aux": "has attention sinks",
    "position_bias": "biases attention by position",
    "alibi": "biases attention by position",
}
_NOT_ROUTED = "does not use transformers' attention interface in every layer"


class IneligibleError(Exception):
    """Completes the sentence 'This model ...'."""


def examine(loaded: Loaded, probe: list[int]) -> Samples:
    """Raises `IneligibleError`."""
    model, context = loaded.model, loaded.context
    _check_config(model, context)
    try:
        samples = _sample_layers(model, context)
        _compare_with_stock(model, samples, probe)
        for adapter in loaded.plan.model.adapters:
            # PEFT's copy of an attention layer has a config of its own, which stays stock.
            loaded.adapters.activate(adapter.name)
            if len(_sample_layers(model, context)) != len(samples):
                raise IneligibleError(_NOT_ROUTED)
    except (IneligibleError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise IneligibleError(f"does not run on a shared cache ({cause(error)})") from error
    return samples


def cache_kind(samples: Samples) -> type[Cache]:
    """In float32 the blocks gain nothing on a Xeon, and slow a single client."""
    suited = all(key.is_cpu and key.dtype == torch.bfloat16 for key, _ in samples)
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return BlockCache if suited and is_x86 else RowCache


def fastest_network(model: Any, samples: Samples, probe: list[int]) -> Network:
    """Another release of transformers may name or compute Llama's parts differently."""
    scheduler = Scheduler(capacity=BLOCK, max_batch=1, prefill_tokens=BLOCK, block=BLOCK)
    scheduler.add(Sequence(probe, len(probe)))
    with suppress(AttributeError, RuntimeError, TypeError):
        if is_packed_llama(model):
            network, cache = Llama(model), cache_kind(samples)(samples, BLOCK)
            if not _differs(model, probe, forward(network, cache, scheduler.plan().chunks)[1][0]):
                return network
    return stock(model)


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


def _sample_layers(model: Any, context: int) -> Samples:
    samples: Samples = []

    def record(
        query: Tensor, key: Tensor, value: Tensor, mask: Any = None, **options: Any
    ) -> Tensor:
        for name, reason in _OTHER_ATTENTION.items():
            if options.get(name) is not None:
                raise IneligibleError(reason)
        if (window := options.get("sliding_window")) and window < context:
            raise IneligibleError(_window_reason(window))
        if mask is not None or options.get("attention_mask") is not None:
            raise IneligibleError("makes attention masks of its own")
        samples.append((key, value))
        return value.new_zeros(1, 1, query.shape[1], value.shape[3])

    with attending(model.config, record):
        model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=False)
    if not samples:
        raise IneligibleError(_NOT_ROUTED)
    return samples


def _compare_with_stock(model: Any, samples: Samples, probe: list[int]) -> None:
    """Two sequences, in chunks and then a token at a time, against one plain forward pass each."""
    scheduler = Scheduler(capacity=2 * BLOCK, max_batch=2, prefill_tokens=7, block=BLOCK)
    cache = cache_kind(samples)(samples, 2 * BLOCK)
    texts = {Sequence(ids[:-2], len(ids)): ids for ids in (probe[:12], probe[:12][:2:-1])}
    for sequence in texts:
        scheduler.add(sequence)
    while (step := scheduler.plan()).chunks:
        for placement in step.placements:
            cache.place(placement)
        for chunk, logits in zip(*forward(stock(model), cache, step.chunks), strict=True):
            sequence, whole = chunk.sequence, texts[chunk.sequence]
            if len(sequence.tokens) < len(whole):
                sequence.tokens.append(whole[len(sequence.tokens)])
                continue
            scheduler.remove(sequence)
            if _differs(model, whole, logits):
                raise IneligibleError("gives other logits on a shared cache than by itself")


def _differs(model: Any, tokens: list[int], logits: Tensor) -> bool:
    ids = torch.tensor([tokens], device=model.device)
    expected = model(input_ids=ids, use_cache=False).logits[0, -1].float()
    # Rounding in 16 bits or fewer moves logits by a few percent; a wrong mask, by far more.
    exact = model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
    return bool((logits.float() - expected).norm() > (1e-3 if exact else 0.25) * expected.norm())
