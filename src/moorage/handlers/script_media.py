"""Images and audio that a script hands to its model, which may have come straight from a client."""

import asyncio
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moorage.catalog.problem import Problem
from moorage.engines.media import encode_png
from moorage.tasks.media import Fetcher, MediaLoader


@dataclass(slots=True)
class CurrentRequest:
    """The request that the hooks are working on. A worker has only one at a time."""

    trusted_hosts: tuple[str, ...] = ()
    started: float = 0.0
    notices: dict[str, None] = field(default_factory=dict)

    def begin(self) -> None:
        # File times come from a coarser clock, which can be a few milliseconds behind.
        self.started, self.notices = time.time() - 0.02, {}


current_request = CurrentRequest()


class ScriptMediaLoader(MediaLoader):
    """Also loads PIL images, and files that the script itself has named or just written."""

    def __init__(self) -> None:
        super().__init__(Fetcher(current_request.trusted_hosts))

    async def content(self, source: Any, invalid: Problem) -> bytes:
        if hasattr(source, "getbands"):
            return encode_png(source.convert("RGB"), compress_level=1)
        if isinstance(source, os.PathLike) or _just_written(source):
            return await asyncio.to_thread(Path(source).read_bytes)
        return await super().content(source, invalid)


def _just_written(source: Any) -> bool:
    """A client can send any string, but cannot make a file appear during its request."""
    with suppress(OSError, ValueError):
        if isinstance(source, str) and Path(source).is_file():
            return Path(source).stat().st_mtime >= current_request.started
    return False
