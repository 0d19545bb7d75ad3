"""Where unpacked archives and S3 downloads are kept."""

import hashlib
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from moorage.catalog.problems.files import DISK_FULL
from moorage.core.wording import size


def cache_root() -> Path:
    if chosen := os.environ.get("MOORAGE_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moorage"


def cached_folder(kind: str, identity: object, fill: Callable[[Path], None]) -> Path:
    """The folder kept for `identity`. `fill` writes it once, and it appears whole or not at all."""
    # Imported here, since `check` caches nothing and should start quickly.
    from filelock import FileLock, Timeout

    folder = cache_root() / kind / hashlib.sha256(repr(identity).encode()).hexdigest()[:24]
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Delete what a killed process had begun. A living process still holds its lock.
    for begun in folder.parent.glob("*.partial"):
        with suppress(Timeout), FileLock(begun.with_suffix(".lock"), timeout=0):
            shutil.rmtree(begun, ignore_errors=True)
    partial = folder.with_suffix(".partial")
    with FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(mode=0o700)
            try:
                fill(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def require_space(folder: Path, needed: int, what: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise DISK_FULL.error(what=what, needed=size(needed), free=size(free), folder=cache_root())
