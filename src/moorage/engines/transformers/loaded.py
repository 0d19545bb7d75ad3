"""A model in memory, with what it needs to read its input."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from moorage.core.findings import Finding
from moorage.engines.transformers.adapters import Adapters
from moorage.engines.transformers.faults import explain_non_finite
from moorage.engines.transformers.processors import Processors
from moorage.planning.placement import saved_dtype
from moorage.planning.plan import Plan

_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_sequence_length", "seq_length")
# For models with no limit of their own, such as T5 and Mamba.
_DEFAULT_CONTEXT = 4096


@dataclass
class Loaded:
    plan: Plan
    model: Any
    adapters: Adapters
    # For each adapter, and under None for the base model.
    processors: dict[str | None, Processors]
    # A user's script gets the model, and may hook or swap its layers.
    scripted: bool = False

    @cached_property
    def non_finite(self) -> Finding:
        """Why this model's output is NaN. Looked into once, as that reads every weight."""
        return explain_non_finite(self.model, saved_dtype(self.plan.model))

    @cached_property
    def position_limit(self) -> int | None:
        config = self.model.config.get_text_config()
        limits = (getattr(config, key, None) for key in _LENGTH_KEYS)
        limit = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
        # RoBERTa's family counts positions from past the padding index.
        embeddings = getattr(self.model.base_model, "embeddings", None)
        offset = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        return limit - offset - 1 if limit and offset is not None else limit

    @property
    def context(self) -> int:
        return self.plan.options.max_context or self.position_limit or _DEFAULT_CONTEXT

    @property
    def placement(self) -> str:
        devices = sorted({str(parameter.device) for parameter in self.model.parameters()})
        dtype = str(self.model.dtype).removeprefix("torch.")
        quantized = f"{self.plan.options.quantize} weights, " if self.plan.options.quantize else ""
        return f"{quantized}{dtype} on {' and '.join(devices)}"
