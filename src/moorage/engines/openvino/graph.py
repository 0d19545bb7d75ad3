"""Build a decoder of Llama's kind as an OpenVINO graph, straight from its tensors.

OpenVINO finds each layer's cache and attention by their shape in the graph, and replaces them with
paged attention. So they are written as an exporter leaves them, although they never run.
"""

import math
from typing import Any

import numpy
import openvino
from openvino import opset13 as op
from openvino.op.util import Variable, VariableInfo

from moorage.artifact.stored_tensors import Array
from moorage.engines.openvino.gguf_tensors import GgufTensors
from moorage.engines.openvino.tensors import Tensors


def rope_frequencies(rope: dict[str, Any], head_size: int) -> Array:
    inv_freq = float(rope["rope_theta"]) ** -(numpy.arange(0, head_size, 2) / head_size)
    kind = rope.get("rope_type", "default")
    if kind == "llama3":
        # Short waves stay, long ones are stretched, and those between are blended.
        waves = rope["original_max_position_embeddings"] * inv_freq / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = numpy.clip((waves - low) / (high - low), 0, 1)
        inv_freq = inv_freq * (kept + (1 - kept) / rope["factor"])
    scaled: Array = (inv_freq / rope["factor"] if kind == "linear" else inv_freq).astype(
        numpy.float32
    )
    return scaled


def _scalar(value: float) -> Any:
    return op.constant(numpy.full((1, 1, 1), value, numpy.float32))


def _ints(*values: int) -> Any:
    return op.constant(numpy.array(values, numpy.int64))


def _input(name: str, shape: list[int], kind: Any = numpy.int64) -> Any:
    node = op.parameter(shape, kind, name=name)
    node.output(0).set_names({name})
    return node


class DecoderGraph:
    def __init__(self, config: Any, tensors: Tensors | GgufTensors) -> None:
        """`config` is transformers' own, which has applied its defaults and old key names."""
        self._config, self._tensors, self._hidden_size = config, tensors, config.hidden_size
        self._heads, self._kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._head_size = getattr(config, "head_dim", None) or self._hidden_size // self._heads
        self._inputs = [
            _input(n, [-1, -1]) for n in ("input_ids", "attention_mask", "position_ids")
        ]
        self._inputs += [_input(n, [-1], numpy.int32) for n in ("beam_idx", "logits_indices")]
        self._sinks: list[Any] = []
        inv_freq = rope_frequencies(config.rope_parameters, self._head_size)
        positions = op.unsqueeze(op.convert(self._inputs[2], numpy.float32), _ints(1))
        angles = op.matmul(op.constant(inv_freq[None, :, None]), positions, False, False)
        angles = op.transpose(angles, _ints(0, 2, 1))
        angles = op.concat([angles, angles], -1)
        self._cos, self._sin = (op.unsqueeze(f(angles), _ints(1)) for f in (op.cos, op.sin))

    def model(self) -> Any:
        config, tensors = self._config, self._tensors
        table = tensors.matrix(
            ["model.embed_tokens.weight"], [config.vocab_size], self._hidden_size
        )
        hidden = op.gather(table, op.convert(self._inputs[0], numpy.int32), numpy.int32(0))
        hidden = self._scaled(hidden, getattr(config, "embedding_multiplier", 1))
        residual = getattr(config, "residual_multiplier", 1)
        for index in range(config.num_hidden_layers):
            layer = f"model.layers.{index}"
            attended = self._self_attn(self._norm(hidden, f"{layer}.input_layernorm"), layer)
            hidden = op.add(hidden, self._scaled(attended, residual))
            if index == config.num_hidden_layers - 1:
                # Only the tokens that need logits go on. With paged attention, each is a row.
                hidden = op.gather(hidden, self._inputs[4], numpy.int32(0))
            mlp = self._mlp(self._norm(hidden, f"{layer}.post_attention_layernorm"), layer)
            hidden = op.add(hidden, self._scaled(mlp, residual))
        if not config.tie_word_embeddings or tensors.differ("lm_head", "model.embed_tokens"):
            table = tensors.matrix(["lm_head.weight"], [config.vocab_size], self._hidden_size)
        hidden = self._scaled(
            self._norm(hidden, "model.norm"), 1 / getattr(config, "logits_scaling", 1)
        )
        logits = op.result(op.matmul(hidden, table, False, True))
        logits.output(0).set_names({"logits"})
        tensors.require_all_used()
        return openvino.Model([logits], self._sinks, self._inputs)

    def _scaled(self, node: Any, factor: float) -> Any:
        return node if factor == 1 else op.multiply(node, _scalar(factor))

    def _norm(self, node: Any, name: str, size: int | None = None) -> Any:
        weight = self._tensors.vector([f"{name}.weight"], [size or self._hidden_size])
        mean = op.reduce_mean(op.power(node, _scalar(2)), _ints(-1), True)
        root = op.sqrt(op.add(mean, _scalar(self._config.rms_norm_eps)))
        normal = op.multiply(node, op.divide(_scalar(1), root))
        return op.multiply(op.constant(weight[None, None]), normal)

    def _linear(self, node: Any, prefix: str, sizes: dict[str, int], columns: int) -> Any:
        """Projections of one input are one product."""
        weights, biases = ([f"{prefix}.{n}.{part}" for n in sizes] for part in ("weight", "bias"))
        rows = list(sizes.values())
        product = op.matmul(node, self._tensors.matrix(weights, rows, columns), False, True)
        if biases[0] not in self._tensors:
            return product
        return op.add(product, op.constant(self._tensors.vector(biases, rows)[None, None]))

    def _mlp(self, node: Any, layer: str) -> Any:
        inner, prefix = self._config.intermediate_size, f"{layer}.mlp"
        gate, up = (
            self._linear(node, prefix, {n: inner}, self._hidden_size)
            for n in ("gate_proj", "up_proj")
        )
        return self._linear(
            op.multiply(op.swish(gate), up), prefix, {"down_proj": self._hidden_size}, inner
        )

    def _self_attn(self, node: Any, layer: str) -> Any:
        prefix, size = f"{layer}.self_attn", self._head_size
        counts = {"q": self._heads, "k": self._kv_heads, "v": self._kv_heads}
        sizes = {f"{name}_proj": count * size for name, count in counts.items()}
        together = self._linear(node, prefix, sizes, self._hidden_size)
        parts = op.variadic_split(together, numpy.int64(-1), _ints(*sizes.values())).outputs()
        heads = []
        for part, (name, count) in zip(parts, counts.items(), strict=True):
            part = op.reshape(part, _ints(0, 0, count, size), True)
            if self._config.model_type == "qwen3" and name != "v":
                part = self._norm(part, f"{prefix}.{name}_norm", size)
            part = op.transpose(part, _ints(0, 2, 1, 3))
            heads.append(part if name == "v" else self._apply_rope(part))
        query, key, value = heads
        mask = op.unsqueeze(op.convert(self._inputs[1], bool), _ints(1, 2))
        scale = numpy.float32(getattr(self._config, "attention_multiplier", size**-0.5))
        cached = self._kv_cache(key, f"{layer}.key"), self._kv_cache(value, f"{layer}.value")
        attended = op.scaled_dot_product_attention(query, *cached, mask, op.constant(scale))
        attended = op.reshape(op.transpose(attended, _ints(0, 2, 1, 3)), _ints(0, 0, -1), True)
        return self._linear(attended, prefix, {"o_proj": self._hidden_size}, self._heads * size)

    def _apply_rope(self, node: Any) -> Any:
        half, step, axis = self._head_size // 2, _ints(1), _ints(3)
        first = op.slice(node, _ints(0), _ints(half), step, axis)
        second = op.slice(node, _ints(half), _ints(2**63 - 1), step, axis)
        minus = op.constant(numpy.full((1, 1, 1, 1), -1, numpy.float32))
        rotated = op.concat([op.multiply(second, minus), first], -1)
        return op.add(op.multiply(node, self._cos), op.multiply(rotated, self._sin))

    def _kv_cache(self, new: Any, name: str) -> Any:
        count, size, beams = self._kv_heads, self._head_size, self._inputs[3]
        info = VariableInfo()
        info.data_shape = openvino.PartialShape([-1, count, -1, size])
        info.data_type, info.variable_id = openvino.Type.f32, name
        variable = Variable(info)
        empty = op.concat([op.shape_of(beams), _ints(count, 0, size)], 0)
        past = op.read_value(op.broadcast(numpy.float32(0), empty), variable)
        whole = op.concat([op.gather(past, beams, numpy.int64(0)), new], 2)
        self._sinks.append(op.assign(whole, variable))
        if count == self._heads:
            return whole
        copies = _ints(1, 1, self._heads // count, 1, 1)
        spread = op.broadcast(op.unsqueeze(whole, _ints(2)), copies, broadcast_spec="BIDIRECTIONAL")
        return op.reshape(spread, _ints(0, self._heads, -1, size), True)
