"""Everything that the front has decided before it starts a worker."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeVar

from moorage.artifact.model import GgufModel, Model
from moorage.artifact.script import Script
from moorage.catalog.tasks import Task
from moorage.core.options import ModelOptions

# A checkpoint is a folder as transformers saves it.
ModelFormat = Literal["checkpoint", "gguf"]


@dataclass(frozen=True, slots=True)
class Plan:
    format: ClassVar[ModelFormat] = "checkpoint"

    options: ModelOptions
    model: Model
    task: Task
    # The engine's name once it is chosen, and a clause that says why.
    engine: str = ""
    engine_reason: str = ""
    # The small model that drafts tokens for this one.
    draft: "Plan | None" = None

    @property
    def adapter_names(self) -> tuple[str, ...]:
        return tuple(adapter.name for adapter in self.model.adapters)


@dataclass(frozen=True, slots=True)
class GgufPlan:
    format: ClassVar[ModelFormat] = "gguf"

    options: ModelOptions
    model: GgufModel
    task: Task
    engine: str = ""
    engine_reason: str = ""
    draft: "GgufPlan | None" = None

    @property
    def adapter_names(self) -> tuple[str, ...]:
        return tuple(self.model.adapters)


PlanT = TypeVar("PlanT", bound=Plan | GgufPlan)


@dataclass(frozen=True, slots=True)
class ScriptPlan:
    """For one worker of a user's script. Only a script without model_fn needs a `Plan` too."""

    options: ModelOptions
    script: Script
    name: str
    command_with_base: Callable[[str], str]
    # The longest that one request may spend in the hooks, in seconds.
    timeout: float
    trusted_hosts: tuple[str, ...] = ()
    gpu: int | None = None
