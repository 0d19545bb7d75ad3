"""An engine that answers only when the test says so."""

import queue
from dataclasses import dataclass

from moorage.catalog.tasks import TASKS
from moorage.engines.protocol import EngineInfo, RequestHandle


@dataclass
class Held:
    request: object
    handle: RequestHandle


class ScriptedEngine:
    def __init__(self, task="text-generation"):
        self.info = EngineInfo("scripted", TASKS[task])
        self._held = queue.Queue()

    def submit(self, request, emit):
        handle = RequestHandle(emit)
        self._held.put(Held(request, handle))
        return handle.cancel

    def next(self):
        return self._held.get(timeout=30)
