"""Models on this machine: a folder, a GGUF file or an archive."""

import os
import tarfile
from collections import deque
from pathlib import Path

from moorage.artifact.archive import OnUnpack, archive_snapshot, unpacked
from moorage.artifact.gguf_header import looks_like_gguf
from moorage.artifact.layout import ARCHIVE_SUFFIXES, parts_of, unused_weights
from moorage.artifact.snapshot import (
    MAX_FILES,
    Entry,
    EntryReader,
    Snapshot,
    header_entry,
    opener_for,
)
from moorage.catalog.problems.files import DANGLING_LINK, NOT_A_MODEL, PATH_NOT_FOUND

# A file with one of these is only a part of a model.
PART_SUFFIXES = (".safetensors", ".bin", ".json", ".pt", ".pth")
_FORMS = "MODEL is a Hub id (owner/name), a folder, a .tar.gz, a .gguf file or an s3:// URI."
_SKIPPED_FOLDERS = ("__pycache__", "node_modules", "site-packages")


def fetch_local(name: str, on_unpack: OnUnpack) -> Path:
    path = _existing_path(name)
    return path if path.is_dir() or looks_like_gguf(path) else unpacked(path, name, on_unpack)


def local_snapshot(name: str) -> Snapshot:
    path = _existing_path(name)
    if path.is_dir():
        return _folder_snapshot(name, path)
    if looks_like_gguf(path):
        return _gguf_snapshot(name, path)
    if not name.lower().endswith((*ARCHIVE_SUFFIXES, ".gz")) and not tarfile.is_tarfile(path):
        hint = "Name a model, an MLflow model's folder, a script or a requirements file."
        raise NOT_A_MODEL.error(name, found=f"{path.name} is no archive or model.", hint=hint)
    with path.open("rb") as file:
        return archive_snapshot(name, file)


def _existing_path(name: str) -> Path:
    """A folder, a GGUF file, or what can only be an archive."""
    path = Path(name).expanduser().absolute()
    if not name or not path.exists():
        raise PATH_NOT_FOUND.error(what=f"'{name}'", hint=_FORMS)
    if path.is_dir() or looks_like_gguf(path):
        return path
    if path.suffix in PART_SUFFIXES:
        hint = f"Name the folder that holds the whole model: {path.parent}"
        raise NOT_A_MODEL.error(found=f"{name} is only one file of a model.", hint=hint)
    if path.suffix in (".zip", ".onnx"):
        raise NOT_A_MODEL.error(found=f"Moorage does not read {path.suffix} files.", hint=_FORMS)
    return path


def _gguf_snapshot(source: str, path: Path) -> Snapshot:
    files = {}
    for name in parts_of(path.name):
        if (part := path.with_name(name)).is_file():
            opener, where = opener_for(part), source.removesuffix(path.name) + name
            files[name] = header_entry(part.stat().st_size, opener, where, gguf=True)
    return Snapshot(source, "file", files)


def _folder_snapshot(source: str, top: Path) -> Snapshot:
    found = _walk(top)
    reader, unused, files = EntryReader(source), unused_weights(found), {}
    for name, entry in found.items():
        if entry.is_file():
            size, opener = entry.stat().st_size, opener_for(Path(entry))
            files[name] = Entry(size) if name in unused else reader.read(name, size, opener)
        elif entry.is_symlink():
            target = str(Path(entry).readlink())
            fault = DANGLING_LINK.finding(Path(source, name), name=name, target=target)
            files[name] = Entry(0, fault=fault)
    return Snapshot(source, "folder", files)


def _walk(top: Path) -> dict[str, os.DirEntry[str]]:
    """Nearest first, so that the limits fall on what lies deepest. Links are followed once."""
    found: dict[str, os.DirEntry[str]] = {}
    waiting, seen = deque([""]), {top.resolve()}
    while waiting and len(found) < MAX_FILES:
        prefix = waiting.popleft()
        for entry in sorted(os.scandir(top / prefix), key=lambda entry: entry.name):
            if not os.path.isdir(entry):  # noqa: PTH112 - Unlike is_dir, it survives a link loop.
                found[prefix + entry.name] = entry
            elif (real := Path(entry).resolve()) not in seen and _is_searched(entry.name, real):
                seen.add(real)
                waiting.append(f"{prefix}{entry.name}/")
    return found


def _is_searched(name: str, folder: Path) -> bool:
    if name.startswith(".") or name in _SKIPPED_FOLDERS or not os.access(folder, os.R_OK | os.X_OK):
        return False
    return not any((folder / mark).exists() for mark in ("pyvenv.cfg", "conda-meta"))
