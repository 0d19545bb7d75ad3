"""Llama's layers in fewer calls, for a model whose weights are packed.

With a small model, one thread spends half of a decoding step on going from one small operation
to the next, while the others wait.
"""

from typing import Any

import torch
from torch import Tensor

from moorage.engines.transformers.prepack import Packed, PackedLinear, SiblingLinear
from moorage.engines.transformers.runner.attention import AttentionFn

_LLAMA_MODULES = {
    f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mistral", "qwen2", "qwen3")
}


def is_packed_llama(model: Any) -> bool:
    if type(model).__module__ not in _LLAMA_MODULES or model.config.hidden_act != "silu":
        return False
    return all(
        isinstance(linear, PackedLinear) and isinstance(layer.self_attn.q_proj, SiblingLinear)
        for layer in model.model.layers
        for name, linear in layer.named_modules()
        if name.endswith("_proj")
    )


class FusedLlama:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._layers = [_DecoderLayer(layer) for layer in model.model.layers]

    def __call__(
        self,
        tokens: list[int],
        positions: list[int],
        attend: AttentionFn,
        logits_to_keep: list[int],
    ) -> Tensor:
        body = self._model.model
        x = body.embed_tokens(torch.tensor(tokens))
        cos, sin = (part[:, :, None] for part in body.rotary_emb(x, torch.tensor([positions])))
        sin[..., : sin.shape[-1] // 2].neg_()
        for layer in self._layers:
            attended = layer.self_attn(x, cos, sin, attend)
            # After the last attention, only the tokens that need logits matter.
            if layer is self._layers[-1] and len(logits_to_keep) < len(tokens):
                x, attended = x[logits_to_keep], attended[logits_to_keep]
            x = layer.mlp(x, attended)
        logits: Tensor = self._model.lm_head(body.norm(x))
        return logits


class _DecoderLayer:
    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._input_layernorm = layer.input_layernorm.forward
        self._post_attention_layernorm = layer.post_attention_layernorm.forward
        self._head_norms = [
            norm for name, norm in attention.named_children() if name in ("q_norm", "k_norm")
        ]
        self._qkv: Packed = attention.q_proj.packed
        self._out: Packed = attention.o_proj.packed
        self._gate: Packed = mlp.gate_proj.packed
        self._up: Packed = mlp.up_proj.packed
        self._down: Packed = mlp.down_proj.packed
        self._head_dim, self._scale = attention.head_dim, attention.scaling
        self._heads = attention.config.num_attention_heads, attention.config.num_key_value_heads

    def self_attn(self, x: Tensor, cos: Tensor, sin: Tensor, attend: AttentionFn) -> Tensor:
        """The first half of `sin` is negated, so that a roll replaces `rotate_half`."""
        tokens, heads = x.shape[0], self._heads
        qkv = self._qkv.multiply(self._input_layernorm(x)).view(1, tokens, -1, self._head_dim)
        qk, value = qkv.split_with_sizes((sum(heads), heads[1]), 2)
        if self._head_norms:
            parts = zip(self._head_norms, qk.split_with_sizes(heads, 2), strict=True)
            qk = torch.cat([norm(part) for norm, part in parts], 2)
        rotated = qk.roll(self._head_dim // 2, 3).mul_(sin).addcmul_(qk, cos)
        query, key = rotated.transpose(1, 2).split_with_sizes(heads, 1)
        return attend(query, key, value.transpose(1, 2), scaling=self._scale).reshape(tokens, -1)

    def mlp(self, x: Tensor, attended: Tensor) -> Tensor:
        x = self._out.multiply(attended).add_(x)
        normed = self._post_attention_layernorm(x)
        return self._down.multiply(self._up.times(normed, self._gate.silu(normed))).add_(x)
