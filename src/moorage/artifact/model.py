"""A model on this machine, found whole and ready to be loaded, with its adapters."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moorage.artifact.gguf_header import GgufHeader
from moorage.artifact.weights import TensorInfo

# The name by which a request asks for the model without any adapter.
BASE = "base"


@dataclass(frozen=True, slots=True)
class Weights:
    stored_bytes: int
    # Pickles do not tell these two without being loaded.
    parameters: int | None
    dtype: str | None
    files: tuple[Path, ...] = ()


@dataclass(frozen=True, slots=True)
class Adapter:
    name: str
    folder: Path
    config: dict[str, Any]
    weights: Path
    # None if the weights are pickled.
    tensors: dict[str, TensorInfo] | None


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    folder: Path
    config: dict[str, Any]
    weights: Weights
    adapters: tuple[Adapter, ...] = ()
    # The adapter that answers a request which names none.
    default_adapter: str | None = None
    # The fix to show if the base's weights turn out to be incomplete, and the adapter is whole.
    base_fix: str | None = None


@dataclass(frozen=True, slots=True)
class GgufModel:
    name: str
    parts: tuple[Path, ...]
    # The first part's keys, with the sizes of all parts.
    header: GgufHeader
    projector: Path | None = None
    adapters: dict[str, Path] = field(default_factory=dict)
    default_adapter: str | None = None
