"""Llama's layers in fewer calls, for a model whose weights are packed.

With a small model, one thread spends half of a decoding step on going from one small operation
to the next, while the others wait.
"""

from typing import Any

import torch
from torch import Tensor

from moorage.engines.transformers.kernels import Packed
from moorage.engines.transformers.packing import PackedLinear, SiblingLinear
from moorage.engines.transformers.slots.attention import Attend

_ALIKE = {
    f"transformers.models.{name}.modeling_{name}" for name in ("llama", "mistral", "qwen2", "qwen3")
}


def is_packed_llama(model: Any) -> bool:
    if type(model).__module__ not in _ALIKE or model.config.hidden_act != "silu":
        return False
    return all(
        isinstance(linear, PackedLinear) and isinstance(layer.self_attn.q_proj, SiblingLinear)
        for layer in model.model.layers
        for name, linear in layer.named_modules()
        if name.endswith("_proj")
    )


class Llama:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._layers = [_Layer(layer) for layer in model.model.layers]

    def __call__(
        self, tokens: list[int], positions: list[int], attend: Attend, kept: list[int]
    ) -> Tensor:
        body = self._model.model
        x = body.embed_tokens(torch.tensor(tokens))
        cos, sin = (part[:, :, None] for part in body.rotary_emb(x, torch.tensor([positions])))
        sin[..., : sin.shape[-1] // 2].neg_()
        for layer in self._layers:
            seen = layer.look(x, cos, sin, attend)
            # Past the last attention, no token matters to another.
            if layer is self._layers[-1] and len(kept) < len(tokens):
                x, seen = x[kept], seen[kept]
            x = layer.finish(x, seen)
        logits: Tensor = self._model.lm_head(body.norm(x))
        return logits


class _Layer:
    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._first_norm = layer.input_layernorm.forward
        self._second_norm = layer.post_attention_layernorm.forward
        self._head_norms = [
            norm for name, norm in attention.named_children() if name in ("q_norm", "k_norm")
        ]
        self._qkv: Packed = attention.q_proj.packed
        self._out: Packed = attention.o_proj.packed
        self._gate: Packed = mlp.gate_proj.packed
        self._up: Packed = mlp.up_proj.packed
        self._down: Packed = mlp.down_proj.packed
        self._size, self._scale = attention.head_dim, attention.scaling
        self._heads = attention.config.num_attention_heads, attention.config.num_key_value_heads

    def look(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        """The first half of `sin` is negated, so that a roll does for `rotate_half`."""
        tokens, heads = x.shape[0], self._heads
        qkv = self._qkv.multiply(self._first_norm(x)).view(1, tokens, -1, self._size)
        qk, value = qkv.split_with_sizes((sum(heads), heads[1]), 2)
        if self._head_norms:
            parts = zip(self._head_norms, qk.split_with_sizes(heads, 2), strict=True)
            qk = torch.cat([norm(part) for norm, part in parts], 2)
        turned = qk.roll(self._size // 2, 3).mul_(sin).addcmul_(qk, cos)
        query, key = turned.transpose(1, 2).split_with_sizes(heads, 1)
        return attend(query, key, value.transpose(1, 2), scaling=self._scale).reshape(tokens, -1)

    def finish(self, x: Tensor, seen: Tensor) -> Tensor:
        x = self._out.multiply(seen).add_(x)
        normal = self._second_norm(x)
        return self._down.multiply(self._up.times(normal, self._gate.silu(normal))).add_(x)
