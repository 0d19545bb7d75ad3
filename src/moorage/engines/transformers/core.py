"""A loaded model that takes requests and computes in steps. It has no thread of its own."""

import os
from dataclasses import replace
from typing import Self

import torch

from moorage.artifact.model import BASE
from moorage.catalog.problems.payload import UNKNOWN_ADAPTER
from moorage.core.events import Event, Failed
from moorage.core.findings import MoorageError
from moorage.core.requests import Invoke, Request
from moorage.core.wording import choices
from moorage.engines.protocol import EngineInfo, RequestHandle
from moorage.engines.transformers.backend import Backend
from moorage.engines.transformers.faults import failure_of
from moorage.engines.transformers.load import load
from moorage.engines.transformers.loaded import Loaded
from moorage.planning.machine import usable_cores
from moorage.planning.plan import Plan


class Core:
    def __init__(self, loaded: Loaded) -> None:
        self.loaded, plan = loaded, loaded.plan
        self._model = plan.model
        with torch.inference_mode():
            self._backend = backend = _backend_for(loaded)
        names = tuple(adapter.name for adapter in plan.model.adapters)
        context = f", context {backend.context}" if backend.context else ""
        self.info = EngineInfo(
            name=plan.model.name,
            task=plan.task,
            adapters=(*names, BASE) if names else (),
            aliases=(plan.options.model,),
            context=backend.context,
            default_beams=backend.default_beams,
            summary=f"{plan.task.name}, {loaded.placement}{context}, {backend.batching}",
        )

    @classmethod
    def start(cls, plan: Plan, *, scripted: bool = False) -> Self:
        """Load the model, and have it answer once."""
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(usable_cores())
        with torch.no_grad():
            core = cls(replace(load(plan), scripted=scripted))
        core._warm_up()
        return core

    def accept(self, request: Request, handle: RequestHandle) -> None:
        """May be called on another thread than `step`."""
        assert not isinstance(request, Invoke)
        try:
            if not handle.cancelled:
                self._backend.accept(request, self._adapter(request.adapter), handle)
        except BaseException as error:  # A panic in tokenizers' Rust is no `Exception`.
            handle.emit(Failed(failure_of(error)))

    def wants_company(self) -> bool:
        return self._backend.wants_company()

    def step(self) -> bool:
        """False when there is no work. Raises `MoorageError` if the process cannot go on."""
        with torch.inference_mode():
            return self._backend.step()

    def rest(self) -> None:
        """Leave the model as a script that calls it directly expects it."""
        with torch.inference_mode():
            self.loaded.adapters.activate(self._model.default_adapter)

    def _adapter(self, name: str | None) -> str | None:
        if name is None:
            return self._model.default_adapter
        names = [adapter.name for adapter in self._model.adapters]
        if name != BASE and name not in names:
            raise UNKNOWN_ADAPTER.error(name=name, hint=choices(name, [*names, BASE]))
        return None if name == BASE else name

    def _warm_up(self) -> None:
        """A real request to the default model and to each adapter, before anyone else's."""
        names = [self._model.default_adapter, *(adapter.name for adapter in self._model.adapters)]
        for name in dict.fromkeys(names):
            events: list[Event] = []
            self.accept(
                replace(self._backend.warm_up_request(), adapter=name), RequestHandle(events.append)
            )
            while self.step():
                pass
            if isinstance(events[-1], Failed):
                raise MoorageError(events[-1].finding)


def _backend_for(loaded: Loaded) -> Backend:
    """Imported on demand: the pipelines alone take seconds."""
    if loaded.plan.task.generates:
        from moorage.engines.transformers.generation import Generation

        return Generation(loaded)
    if loaded.plan.task.family == "embedding":
        from moorage.engines.transformers.embedding import Embedding

        return Embedding(loaded)
    from moorage.engines.transformers.pipelines import Pipelines

    return Pipelines(loaded)
