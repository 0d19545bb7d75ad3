"""Where unpacked archives, S3 downloads and converted models are kept."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from moorage.catalog.problems.files import DISK_FULL, FILE_UNREADABLE
from moorage.core.wording import cause, size

# Of each kind. Each is as large as its model, and can be made again.
_KEPT_DERIVED = 4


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


def derived_folder(
    kind: str, sources: Iterable[Path], form: object, fill: Callable[[Path], None]
) -> Path:
    """A `cached_folder` that is made anew when a source changes. Only the last few are kept."""
    stamps = [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in sources]
    try:
        folder = cached_folder(kind, (stamps, form), fill)
    except OSError as error:
        raise FILE_UNREADABLE.error(cache_root(), cause=cause(error)) from error
    # A cache that was filled when an image was built may be read-only.
    with suppress(OSError):
        os.utime(folder)
    # Another engine that still runs on one of these keeps the file that it has mapped.
    others = [path for path in folder.parent.iterdir() if path.is_dir() and not path.suffix]
    for stale in sorted(others, key=os.path.getmtime)[:-_KEPT_DERIVED]:
        shutil.rmtree(stale, ignore_errors=True)
    return folder


def require_space(folder: Path, needed: int, what: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise DISK_FULL.error(what=what, needed=size(needed), free=size(free), folder=cache_root())
