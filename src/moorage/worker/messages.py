"""What the front and the worker say to each other, over a socket pair that only they hold.

The front's first message is the `Plan`. The worker's first is `Ready` or `Fatal`.
"""

from dataclasses import dataclass

from moorage.core.events import Event
from moorage.core.findings import Finding
from moorage.core.requests import Request
from moorage.engines.protocol import EngineInfo


@dataclass(frozen=True, slots=True)
class AddRequest:
    id: int
    request: Request


@dataclass(frozen=True, slots=True)
class AbortRequest:
    id: int


@dataclass(frozen=True, slots=True)
class Ready:
    info: EngineInfo


@dataclass(frozen=True, slots=True)
class RequestEvent:
    id: int
    event: Event


@dataclass(frozen=True, slots=True)
class Fatal:
    """The worker's last message."""

    finding: Finding
