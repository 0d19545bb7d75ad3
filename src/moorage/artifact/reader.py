"""Read a model once for a command that both checks and loads it."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from moorage.artifact.gguf_header import GgufHeader
from moorage.artifact.layout import ARCHIVE_SUFFIXES
from moorage.artifact.locate import fetch, model_root, take_snapshot
from moorage.artifact.model_files import ModelFiles
from moorage.artifact.snapshot import Entry, Snapshot, header_entry, opener_for
from moorage.artifact.trainer_output import Checkpoint
from moorage.core.findings import MoorageError

log = logging.getLogger(__name__)


class ModelReader:
    """Remembers what a check has read, so that loading does not read it again.

    Make one for each command, since it does not notice every change to a file. An archive can only
    be checked by decompressing all of it. With `unpack`, that pass also unpacks it into the cache.
    """

    def __init__(self, *, unpack: bool = False) -> None:
        self._unpack = unpack
        self._snapshots: dict[tuple[str, str | None], Snapshot] = {}
        self._fetched: dict[tuple[str, str | None, bool], Path] = {}
        self._entries: dict[Path, Entry] = {}
        self._announced: set[tuple[str, str]] = set()

    def snapshot(self, name: str, revision: str | None = None) -> Snapshot:
        key = (name, revision)
        if self._unpack and name.endswith(ARCHIVE_SUFFIXES):
            # The snapshot below reports whatever is wrong with the archive.
            with suppress(MoorageError):
                self.fetch(name, revision)
        if key not in self._snapshots:
            self._snapshots[key] = take_snapshot(name, revision)
        if checkpoint := self._snapshots[key].checkpoint:
            self._announce(name, checkpoint)
        return self._snapshots[key]

    def fetch(self, name: str, revision: str | None = None, *, code: bool = False) -> Path:
        """A folder or a GGUF file on this machine. With `code`, Python files come too."""
        key = (name, revision)
        if not (path := self._fetched.get((*key, code))):
            keep = partial(self._snapshots.setdefault, key)
            announce = partial(self._announce, name)
            path = fetch(name, revision, code=code, on_unpack=keep, on_checkpoint=announce)
            self._fetched[*key, code] = path
        if snapshot := self._snapshots.get(key):
            folder = path if path.is_dir() else path.parent
            if snapshot.checkpoint and snapshot.kind in ("hub", "s3"):
                # The snapshot's names begin above the one checkpoint that was downloaded.
                folder = Path(f"{folder}/".removesuffix(snapshot.checkpoint.folder))
            # A damaged file is read again, so that the error names its path on this machine.
            read = {n: e for n, e in snapshot.files.items() if e.content or e.tensors or e.gguf}
            self._entries |= {folder / file: entry for file, entry in read.items()}
        return path

    def model(self, name: str, revision: str | None = None, *, code: bool = False) -> ModelFiles:
        """Fetch a transformers model or a PEFT adapter."""
        return self.model_in(self.fetch(name, revision, code=code), name)

    def model_in(self, top: Path, shown_as: str) -> ModelFiles:
        """The model in a fetched folder. Only the files that are asked for are opened."""
        folder = model_root(top, shown_as, partial(self._announce, shown_as))
        return ModelFiles(Snapshot(str(folder), "folder", _LazyFolder(self, folder)), "")

    def gguf_header(self, path: Path) -> GgufHeader:
        entry = self.entry(path, gguf=True)
        if entry.fault:
            raise MoorageError(entry.fault)
        assert entry.gguf
        return entry.gguf

    def entry(self, path: Path, *, gguf: bool = False) -> Entry:
        """The text of a JSON file, or the header of any other, which is taken for weights."""
        size, entry = path.stat().st_size, self._entries.get(path)
        is_json = path.suffix == ".json" and not gguf
        was_read = entry and (entry.gguf if gguf else entry.content or entry.tensors)
        if entry and was_read and entry.size == size:
            return entry
        if is_json:
            entry = Entry(size, path.read_bytes())
        else:
            entry = header_entry(size, opener_for(path), str(path), gguf=gguf)
        self._entries[path] = entry
        return entry

    def _announce(self, name: str, checkpoint: Checkpoint) -> None:
        if (name, checkpoint.folder) not in self._announced:
            self._announced.add((name, checkpoint.folder))
            log.info("Using %s of %s: %s", checkpoint.folder.rstrip("/"), name, checkpoint.reason)


class _LazyFolder(Mapping[str, Entry]):
    """Lists only the folder's own files, but finds those below it too."""

    def __init__(self, reader: ModelReader, folder: Path) -> None:
        self._reader, self._folder = reader, folder

    def __getitem__(self, name: str) -> Entry:
        if not (path := self._folder / name).is_file():
            raise KeyError(name)
        return self._reader.entry(path)

    def __iter__(self) -> Iterator[str]:
        return (path.name for path in self._folder.iterdir() if path.is_file())

    def __len__(self) -> int:
        return sum(1 for _ in self)
