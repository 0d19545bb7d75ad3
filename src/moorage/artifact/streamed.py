"""A snapshot of an archive, from one pass through it. Nothing is unpacked."""

import posixpath
import tarfile
from dataclasses import replace
from functools import partial
from typing import IO, cast

from moorage.artifact.archive import DAMAGE, MAX_ENTRIES, escapes
from moorage.artifact.configs import LFS_PREFIX
from moorage.artifact.entries import EntryReader
from moorage.artifact.snapshot import Entry, Snapshot
from moorage.catalog.problems.files import BROKEN_ARCHIVE, LFS_POINTER, NOT_GZIP, UNSAFE_ARCHIVE
from moorage.core.findings import Finding, MoorageError
from moorage.core.wording import cause

_GZIP = b"\x1f\x8b"
_OTHER_FORMS = {b"BZh": "compressed with bzip2", b"\xfd7zXZ": "compressed with xz"}


def archive_snapshot(source: str, file: IO[bytes]) -> Snapshot:
    snapshot = Snapshot(source, "archive", {})
    start = file.read(len(LFS_PREFIX))
    file.seek(0)
    try:
        _require_tar(source, start)
        with tarfile.open(fileobj=file) as tar:
            _read_entries(tar, snapshot)
            # The checksum is at the very end, past the last entry.
            while tar.fileobj.read(1 << 20):
                pass
    except DAMAGE as error:
        snapshot.faults.append(BROKEN_ARCHIVE.finding(source, cause=cause(error)))
    except MoorageError as error:
        snapshot.faults.append(error.finding)
    else:
        if not start.startswith(_GZIP):
            forms = (form for magic, form in _OTHER_FORMS.items() if start.startswith(magic))
            snapshot.faults.append(NOT_GZIP.finding(source, form=next(forms, "not compressed")))
    return snapshot


def _require_tar(source: str, start: bytes) -> None:
    if start == LFS_PREFIX:
        raise LFS_POINTER.error(source, name=posixpath.basename(source))
    if start.startswith(b"PK\x03\x04"):
        raise BROKEN_ARCHIVE.error(source, cause="it is a zip file under another name.")


def _read_entries(tar: tarfile.TarFile, snapshot: Snapshot) -> None:
    def content(member: tarfile.TarInfo) -> IO[bytes]:
        return cast("IO[bytes]", tar.extractfile(member))

    reader, links = EntryReader(snapshot.source), []
    for count, member in enumerate(tar):
        if count >= MAX_ENTRIES:
            reason = f"is past the limit of {MAX_ENTRIES:,} entries"
            raise MoorageError(_unsafe(snapshot, member, reason))
        if member.isdir():
            continue
        name = posixpath.normpath(member.name)
        if escapes(name):
            reason = "would be written outside the model's folder"
            raise MoorageError(_unsafe(snapshot, member, reason))
        if member.issym() or member.islnk():
            links.append(member)
        elif member.isfile():
            snapshot.files[name] = reader.read(name, member.size, partial(content, member))
        else:
            snapshot.faults.append(_unsafe(snapshot, member, "is a device or a pipe"))
    for member in links:
        snapshot.files[posixpath.normpath(member.name)] = _linked(snapshot, member)


def _linked(snapshot: Snapshot, member: tarfile.TarInfo) -> Entry:
    start = posixpath.dirname(member.name) if member.issym() else ""
    if entry := snapshot.files.get(posixpath.normpath(posixpath.join(start, member.linkname))):
        return replace(entry, link=member.linkname) if member.issym() else entry
    reason = f"links to '{member.linkname}', which is no file of the archive"
    return Entry(0, link=member.linkname, fault=_unsafe(snapshot, member, reason))


def _unsafe(snapshot: Snapshot, member: tarfile.TarInfo, reason: str) -> Finding:
    return UNSAFE_ARCHIVE.finding(snapshot.source, entry=member.name, reason=reason)
