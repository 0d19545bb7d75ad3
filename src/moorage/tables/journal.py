"""The finished rows of a run, kept beside its output. Format 1, which every release must open.

An SQLite file whose `user_version` is the format. `run` has one line: the settings as JSON, and
whether the output was written. `rows` has each row's number, a digest of the cells that were
asked, whether it failed, and its outcome as JSON.
"""

import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from moorage.catalog.problems.batching import BATCH_CHANGED, JOURNAL_UNUSABLE
from moorage.tables.identity import only_makes_room
from moorage.tables.job import Outcome

FORMAT = 1
_MOOR = int.from_bytes(b"Moor")
_TABLES = f"""
BEGIN;
CREATE TABLE run (settings TEXT NOT NULL, written INTEGER NOT NULL);
CREATE TABLE rows (
    number INTEGER PRIMARY KEY, digest BLOB NOT NULL, failed INTEGER NOT NULL, outcome TEXT NOT NULL
);
PRAGMA application_id = {_MOOR};
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_FORGET_CUT_ROWS = """
DELETE FROM rows
WHERE json_extract(outcome, '$.truncated') OR json_extract(outcome, '$.finish_reason') = 'length'
"""
_KEPT = tuple(field.name for field in fields(Outcome) if field.name != "notices")
_HINTS = {
    "SQLITE_BUSY": "Another run is writing the same output: wait for it, or give another --output.",
    "SQLITE_NOTADB": "Move that file away, or give another --output.",
    "SQLITE_CORRUPT": "Delete it to start again.",
    "SQLITE_CANTOPEN": "Give a --journal in a folder that can be written.",
}
_SPACE = (
    "Free some space and run the same command again, which goes on from the finished rows. Where "
    "files cannot be changed in place, as on a Databricks volume, give a --journal on a local disk."
)


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._disposable = False

    def begin(self, settings: Mapping[str, Any], *, restart: bool) -> list[str]:
        """Names the changed settings for which a finished run's answers were dropped."""
        run, now = self._database.execute, json.loads(json.dumps(settings))
        stored, written = run("SELECT settings, written FROM run").fetchone() or ("{}", True)
        before = json.loads(stored)
        changes = [name for name in before | now if before.get(name) != now.get(name)]
        roomier = bool(changes) and only_makes_room(before, now)
        changes = [] if roomier else changes
        (rows,) = run("SELECT count(*) FROM rows WHERE NOT failed").fetchone()
        if changes and rows and not (written or restart):
            raise BATCH_CHANGED.error(rows=rows, changes=", ".join(changes))
        run("BEGIN")
        if changes or restart:
            run("DELETE FROM rows")
        elif roomier:
            run(_FORGET_CUT_ROWS)
        run("DELETE FROM run")
        run("INSERT INTO run VALUES (?, 0)", [json.dumps(now)])
        run("COMMIT")
        return changes if rows and not restart else []

    def digest(self, number: int) -> bytes | None:
        """None unless the row has an answer. One that failed is asked again."""
        query = "SELECT digest FROM rows WHERE number = ? AND NOT failed"
        found: tuple[bytes] | None = self._database.execute(query, [number]).fetchone()
        return found[0] if found else None

    def record(self, number: int, digest: bytes, outcome: Outcome) -> None:
        text = json.dumps({name: getattr(outcome, name) for name in _KEPT})
        values = number, digest, outcome.error is not None, text
        self._database.execute("INSERT OR REPLACE INTO rows VALUES (?, ?, ?, ?)", values)

    def outcome(self, number: int, digest: bytes) -> Outcome | None:
        query = "SELECT digest, outcome FROM rows WHERE number = ?"
        found = self._database.execute(query, [number]).fetchone()
        return Outcome(**json.loads(found[1])) if found and digest.startswith(found[0]) else None

    def end(self, limit: int | None, *, keep: bool) -> None:
        """The output has been written. Answers past its limit still belong to an unfinished run."""
        query = "UPDATE run SET written = NOT EXISTS (SELECT 1 FROM rows WHERE number > ?)"
        self._database.execute(query, [limit])
        self._disposable = not keep

    def is_disposable(self) -> bool:
        return self._disposable or not self._database.execute("SELECT 1 FROM rows").fetchone()


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """Held by one run at a time. Each row survives SIGKILL as soon as it is recorded."""
    try:
        with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as database:
            # Exclusive, so that the log needs no shared memory, which network disks lack.
            database.execute("PRAGMA locking_mode=EXCLUSIVE")
            version = _format_of(database, path)
            database.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL")
            if not version:
                database.executescript(_TABLES)
            journal = Journal(database)
            try:
                yield journal
            finally:
                if journal.is_disposable():
                    database.close()
                    path.unlink(missing_ok=True)
    except sqlite3.Error as error:
        hint = _HINTS.get(getattr(error, "sqlite_errorname", ""), _SPACE)
        raise JOURNAL_UNUSABLE.error(path, cause=error, hint=hint) from error


def _format_of(database: sqlite3.Connection, path: Path) -> int:
    """0 for an empty file."""
    if not database.execute("SELECT 1 FROM sqlite_master").fetchone():
        return 0
    if database.execute("PRAGMA application_id").fetchone() != (_MOOR,):
        raise JOURNAL_UNUSABLE.error(path, cause="it is none", hint=_HINTS["SQLITE_NOTADB"])
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT:
        cause = f"it has format {version}, and this Moorage reads up to {FORMAT}"
        raise JOURNAL_UNUSABLE.error(path, cause=cause, hint="Upgrade Moorage.")
    return version
