"""Merge a LoRA into its base, with whatever was saved beside it, such as resized embeddings.

`pack`, OpenVINO and vLLM all merge through this. A weight is computed when it is read, a few rows
at a time, so memory does not grow with the model.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy

from moorage.artifact import lora
from moorage.artifact.model import Model
from moorage.artifact.stored_tensors import (
    FLOAT_TYPES,
    Array,
    StoredTensor,
    Writable,
    from_float32,
    open_safetensors,
    row_blocks,
    write_checkpoint,
)
from moorage.catalog.problems.loading import ADAPTER_MISMATCH, UNSUPPORTED_ADAPTER

Tensors = Mapping[str, StoredTensor]
_MATRICES = (("lora_A", "lora_B"), ("lora_embedding_A", "lora_embedding_B"))


class UnmergeableError(Exception):
    """Says why the adapter has to stay apart from the weights."""


@dataclass(frozen=True, slots=True)
class LoraUpdate:
    lora_a: StoredTensor
    lora_b: StoredTensor
    scaling: float
    # Embeddings and Conv1D layers store their weight with the inputs first.
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.lora_b.shape[0], self.lora_a.shape[1]
        return shape[::-1] if self.transposed else shape

    def factors(self) -> tuple[Array, Array]:
        """Their product is the update."""
        left, right = self.lora_b.rows() * self.scaling, self.lora_a.rows()
        return (right.T, left.T) if self.transposed else (left, right)


@dataclass(frozen=True, slots=True)
class MergedTensor:
    # The base's tensor, or the one that the adapter puts in its place.
    source: StoredTensor
    dtype: str
    shape: tuple[int, ...]
    update: LoraUpdate | None = None
    # Token ids, and the rows that `trainable_token_indices` has learnt for them.
    tokens: tuple[Sequence[int], StoredTensor] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(numpy.dtype(FLOAT_TYPES[self.dtype]).itemsize)

    def chunks(self) -> Iterator[bytes]:
        return (from_float32(block, self.dtype).tobytes() for block in self.blocks())

    def blocks(self) -> Iterator[Array]:
        """Its rows in order, in float32."""
        factors, known = self.update and self.update.factors(), self.source.shape[0]
        for start, end in row_blocks(self.shape):
            block = self.source.rows(min(start, known), min(end, known))
            if added := end - start - len(block):
                block = numpy.concatenate([block, self._mean_row().repeat(added, 0)])
            if factors:
                block += factors[0][start:end] @ factors[1]
            if self.tokens:
                ids, learnt = self.tokens
                for row, token in enumerate(ids):
                    if start <= token < end:
                        block[token - start] = learnt.rows(row, row + 1)
            yield block

    def _mean_row(self) -> Array:
        """transformers starts new tokens there, and PEFT does not save a table that it froze."""
        sums = [self.source.rows(*span).sum(0) for span in row_blocks(self.source.shape)]
        return numpy.asarray(numpy.sum(sums, 0) / self.source.shape[0], numpy.float32)[None]


class LoraMerge:
    """What merging changes. Raises `UnmergeableError`, and reads no weight that it need not."""

    def __init__(
        self, config: Mapping[str, Any], base: Tensors, peft: Mapping[str, Any], adapter: Tensors
    ) -> None:
        """`config` is the base's config, and `peft` the adapter's."""
        if reason := lora.unmergeable_reason(peft, adapter):
            raise UnmergeableError(reason)
        # In other models, the config also describes the head, and more layers may be tied.
        if not _is_causal_lm(config) and not lora.has_only_lora_matrices(peft, adapter):
            raise UnmergeableError("it changes more than linear layers, and the base is no decoder")
        self._config, self._base, self._peft = config, base, peft
        # The adapter's tensors, by the parameter that they belong to and then by their role.
        self._parts: dict[str, dict[str, StoredTensor]] = {}
        for name, tensor in adapter.items():
            parameter, role = lora.target_of(name)
            self._parts.setdefault(parameter, {})[role] = tensor
        # Both hold only what differs from the base. The tensors have the checkpoint's names.
        self.config_changes: dict[str, Any] = {}
        self.tensors: dict[str, MergedTensor] = {}
        per_token = [name for name in self._parts if _is_per_token(name)]
        for parameter in self._parts.keys() - per_token:
            name = self._stored_name(parameter)
            self.tensors[name] = self._merged(parameter, base[name], base[name].shape)
        if per_token:
            self._merge_vocabulary(per_token, lora.saved_vocabulary_size(adapter))

    @classmethod
    def of(cls, model: Model) -> Self:
        """For an engine that runs a model in safetensors with its one adapter merged."""
        (adapter,) = model.adapters
        base = {k: v for file in model.weights.files for k, v in open_safetensors(file).items()}
        try:
            return cls(model.config, base, adapter.config, open_safetensors(adapter.weights))
        except UnmergeableError as error:
            reason, hint = f"cannot be merged: {error}", "Use --engine transformers."
            facts = {"name": adapter.name, "reason": reason, "hint": hint}
            raise UNSUPPORTED_ADAPTER.error(adapter.folder, **facts) from error

    def write(self, shards: Sequence[Tensors], folder: Path) -> None:
        """Write the base's shards as merged, and the config if it has changed."""
        merged: list[Mapping[str, Writable]] = [
            {name: self.tensors.get(name) or tensor for name, tensor in shard.items()}
            for shard in shards
        ]
        merged[-1] = {
            **merged[-1],
            **{k: v for k, v in self.tensors.items() if k not in self._base},
        }
        write_checkpoint(folder, merged)
        if self.config_changes:
            text = json.dumps({**self._config, **self.config_changes}, indent=2)
            (folder / "config.json").write_text(text, "utf-8")

    def _stored_name(self, parameter: str) -> str:
        # A checkpoint of a model without its head lacks the first part of each name.
        for name in (parameter, parameter.partition(".")[2]):
            if name in self._base:
                return name
        raise UnmergeableError(f"the base has no {parameter} under that name")

    def _merge_vocabulary(self, parameters: list[str], size: int | None) -> None:
        """Give the embeddings and the head the adapter's size, and untie them if they differ."""
        config, base = self._config, self._base
        tables = [name for name in base if _is_weight_of(name, lora.EMBEDDINGS)]
        if len(tables) != 1 or "vocab_size" not in config or not _is_causal_lm(config):
            raise UnmergeableError(f"it changes {parameters[0]}, and the base is no plain decoder")
        (table,) = tables
        known = [*base, *parameters]
        head = next((name for name in known if _is_weight_of(name, lora.HEADS)), "lm_head.weight")
        inputs = next((name for name in parameters if _is_weight_of(name, lora.EMBEDDINGS)), table)
        size = size or base[table].shape[0]
        shape = size, *base[table].shape[1:]
        # Some checkpoints hold a tied weight twice.
        tied = head not in base or (
            config.get("tie_word_embeddings", True) and base[head].equals(base[table])
        )
        shared = (self._shared_table(inputs, head) or base[table]) if tied else None
        embeddings = self._merged(inputs, shared or base[table], shape, base[table].dtype)
        output = self._merged(head, shared or base[head], shape, base.get(head, base[table]).dtype)
        if tied:
            output = replace(output, tokens=output.tokens or embeddings.tokens)
        self.tensors[table] = embeddings
        if not _are_equal(embeddings, output) if tied else config.get("tie_word_embeddings"):
            self.config_changes["tie_word_embeddings"] = False
        if head in base or self.config_changes:
            self.tensors[head] = output
        biases = {name for name in known if _is_per_token(name) and name.endswith(".bias")}
        for name in biases:
            self.tensors[name] = self._merged(name, base[self._stored_name(name)], (size,))
        if size != config["vocab_size"]:
            self.config_changes["vocab_size"] = size
        # torch refuses a padding index past the table's end.
        if isinstance(pad := config.get("pad_token_id"), int) and pad >= size:
            self.config_changes["pad_token_id"] = None

    def _shared_table(self, *parameters: str) -> StoredTensor | None:
        """What the adapter puts in place of a tied weight, under either of its names."""
        for parameter in parameters:
            module = parameter.removesuffix(".weight")
            is_copy = module.endswith(tuple(self._peft.get("modules_to_save") or ()))
            role = "original_module" if is_copy else "saved"
            if saved := self._parts.get(parameter, {}).get(role):
                return saved
        return None

    def _merged(
        self, parameter: str, base: StoredTensor, shape: tuple[int, ...], dtype: str = ""
    ) -> MergedTensor:
        parts, module = self._parts.get(parameter, {}), parameter.rpartition(".")[0]
        source = parts.get("saved", base)
        if not shape or any(each.dtype not in FLOAT_TYPES for each in (base, *parts.values())):
            raise UnmergeableError(f"{parameter} is not an array of 16-bit or 32-bit floats")
        merged = MergedTensor(
            source, dtype or base.dtype, shape, self._update(module, parts, shape)
        )
        saved, update = parts.get("saved"), merged.update
        for found in (update.shape if update else shape, saved.shape if saved else shape):
            if found != shape:
                raise _mismatch(f"{parameter} is {[*shape]}, and the adapter's is {[*found]}.")
        if rows := parts.get("trainable_tokens_delta"):
            ids = self._token_ids(module)
            if rows.shape != (len(ids), *shape[1:]) or not all(0 <= i < shape[0] for i in ids):
                raise _mismatch(f"its trainable_token_indices do not fit {parameter}.")
            return replace(merged, tokens=(ids, rows))
        return merged

    def _update(self, module: str, parts: Tensors, shape: tuple[int, ...]) -> LoraUpdate | None:
        for roles in _MATRICES:
            if not (present := [parts[role] for role in roles if role in parts]):
                continue
            if len(present) < 2 or present[0].shape[0] != present[1].shape[1]:
                raise _mismatch(f"its two matrices for {module} do not make a pair.")
            lora_a, lora_b = present
            outputs, inputs = lora_b.shape[0], lora_a.shape[1]
            # Only a square matrix does not show that it is transposed.
            declared = "embedding" in roles[0] or bool(self._peft.get("fan_in_fan_out"))
            transposed = declared if inputs == outputs else (inputs, outputs) == shape
            scaling = lora.lora_scaling(self._peft, module, lora_a.shape[0])
            return LoraUpdate(lora_a, lora_b, scaling, transposed)
        return None

    def _token_ids(self, module: str) -> Sequence[int]:
        """A head that is tied to the embeddings has their tokens, unless it names its own."""
        ids = self._peft.get("trainable_token_indices") or ()
        if isinstance(ids, dict):
            own = (each for name, each in ids.items() if module.endswith(name))
            return list(next(own, next(iter(ids.values()))))
        return ids


def _is_causal_lm(config: Mapping[str, Any]) -> bool:
    names = config.get("architectures") or ()
    return any(str(name).endswith(("ForCausalLM", "LMHeadModel")) for name in names)


def _is_per_token(parameter: str) -> bool:
    return lora.target_of(parameter).is_per_token


def _is_weight_of(name: str, modules: Sequence[str]) -> bool:
    return f".{name}".endswith(tuple(f".{module}.weight" for module in modules))


def _are_equal(one: MergedTensor, other: MergedTensor) -> bool:
    return all(map(bytes.__eq__, one.chunks(), other.chunks()))


def _mismatch(detail: str) -> Exception:
    return ADAPTER_MISMATCH.error(name="to be merged", detail=detail, base="see its config")
