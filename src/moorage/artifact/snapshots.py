"""Take a snapshot of a model in any form that can be served, without fetching its weights."""

import os
import tarfile
from collections import deque
from functools import partial
from pathlib import Path
from typing import IO

from moorage.artifact.archive import MAX_ENTRIES
from moorage.artifact.entries import EntryReader, gguf_entry, spare_weights
from moorage.artifact.gguf_header import looks_like_gguf
from moorage.artifact.gguf_names import parts_of
from moorage.artifact.locate import HUB_PAGE, is_hub_id, local_path
from moorage.artifact.remote_snapshots import hub_snapshot, s3_snapshot
from moorage.artifact.s3 import ARCHIVE_SUFFIXES
from moorage.artifact.snapshot import Entry, Snapshot
from moorage.artifact.streamed import archive_snapshot
from moorage.catalog.problems.files import DANGLING_LINK, FILE_UNREADABLE, NOT_A_MODEL
from moorage.core.wording import cause

_SKIPPED = ("__pycache__", "node_modules", "site-packages")


def take_snapshot(name: str, revision: str | None) -> Snapshot:
    name = name.removeprefix(HUB_PAGE)
    try:
        if is_hub_id(name):
            return hub_snapshot(name, revision)
        if name.startswith("s3://"):
            return s3_snapshot(name)
        path = local_path(name)
        if path.is_dir():
            return _folder(name, path)
        if looks_like_gguf(path):
            return _gguf(name, path)
        if not name.lower().endswith((*ARCHIVE_SUFFIXES, ".gz")) and not tarfile.is_tarfile(path):
            hint = "Name a model, an MLflow model's folder, a script or a requirements file."
            raise NOT_A_MODEL.error(name, found=f"{path.name} is no archive or model.", hint=hint)
        with path.open("rb") as file:
            return archive_snapshot(name, file)
    except OSError as error:
        raise FILE_UNREADABLE.error(name, cause=cause(error)) from error


def _open(path: Path) -> IO[bytes]:
    return path.open("rb")


def _gguf(source: str, path: Path) -> Snapshot:
    files = {
        part.name: gguf_entry(
            part.stat().st_size, partial(_open, part), source.removesuffix(path.name) + name
        )
        for name in parts_of(path.name)
        if (part := path.with_name(name)).is_file()
    }
    return Snapshot(source, "file", files)


def _folder(source: str, top: Path) -> Snapshot:
    found = _walk(top)
    reader, spare, files = EntryReader(source), spare_weights(found), {}
    for name, entry in found.items():
        if entry.is_file():
            size, opener = entry.stat().st_size, partial(_open, Path(entry))
            files[name] = Entry(size) if name in spare else reader.read(name, size, opener)
        elif entry.is_symlink():
            target = str(Path(entry).readlink())
            fault = DANGLING_LINK.finding(Path(source, name), name=name, target=target)
            files[name] = Entry(0, fault=fault)
    return Snapshot(source, "folder", files)


def _walk(top: Path) -> dict[str, os.DirEntry[str]]:
    """Nearest first, so that the limits fall on what lies deepest. Links are followed once."""
    found: dict[str, os.DirEntry[str]] = {}
    waiting, seen = deque([""]), {top.resolve()}
    while waiting and len(found) < MAX_ENTRIES:
        prefix = waiting.popleft()
        for entry in sorted(os.scandir(top / prefix), key=lambda entry: entry.name):
            if not os.path.isdir(entry):  # noqa: PTH112 - This one bears a loop of links.
                found[prefix + entry.name] = entry
            elif (real := Path(entry).resolve()) not in seen and _is_part(entry.name, real):
                seen.add(real)
                waiting.append(f"{prefix}{entry.name}/")
    return found


def _is_part(name: str, folder: Path) -> bool:
    if name.startswith(".") or name in _SKIPPED or not os.access(folder, os.R_OK | os.X_OK):
        return False
    return not any((folder / mark).exists() for mark in ("pyvenv.cfg", "conda-meta"))
