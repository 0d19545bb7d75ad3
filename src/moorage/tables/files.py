"""Read and write tables in files: CSV, TSV, JSON Lines, Parquet and xlsx."""

import errno
import hashlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from filelock import FileLock

from moorage.artifact.cache import cache_root
from moorage.catalog.problems.files import FILE_UNREADABLE, PATH_NOT_FOUND
from moorage.catalog.problems.loading import INVALID_OPTION, MISSING_EXTRA
from moorage.catalog.problems.table_files import TABLE_DISK_FULL, TABLE_FORMAT, TABLE_NOT_WRITTEN
from moorage.core.findings import MoorageError
from moorage.core.wording import cause, choices
from moorage.tables.formats.cells import cell_json
from moorage.tables.formats.delimited import DelimitedTable, write_delimited
from moorage.tables.formats.json_lines import JsonTable, write_json_lines
from moorage.tables.formats.text import TextFile
from moorage.tables.table import AddedColumn, Row, Table, column_key

Kind = Literal["csv", "tsv", "jsonl", "parquet", "xlsx"]

SUFFIXES: dict[str, Kind] = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".xlsx": "xlsx",
}
_ALSO_READ: dict[str, Kind] = {".json": "jsonl", ".tab": "tsv"}
_SAVE_AGAIN = "Save it as .xlsx or CSV, without a password."
_FOREIGN = {
    b"\xd0\xcf\x11\xe0": ("is an old .xls workbook, or one with a password", _SAVE_AGAIN),
    b"\x1f\x8b": ("is compressed with gzip", "Unpack it first: gunzip"),
    b"\x28\xb5\x2f\xfd": ("is compressed with zstd", "Unpack it first: unzstd"),
    b"\xfd7zXZ": ("is compressed with xz", "Unpack it first: unxz"),
    b"%PDF-": ("is a PDF document", "Put its text in a column of a table."),
    b"ARROW1": ("is an Arrow file", "Save it as Parquet."),
    b"<?xml": ("is XML", _SAVE_AGAIN),
    b"<html": ("is a web page", _SAVE_AGAIN),
    b"<!DOCTYPE": ("is a web page", _SAVE_AGAIN),
    b"version https://git-lfs": ("is a Git LFS pointer", "Run `git lfs pull` in the clone."),
}
_OPTIONS = {
    "--sheet": ("xlsx",),
    "--encoding": ("csv", "tsv", "jsonl"),
    "--delimiter": ("csv", "tsv"),
}
_LIBRARIES = {"parquet": "pyarrow", "xlsx": "xlsxwriter"}
_ANOTHER = "Name a file in a folder that exists and may be written to."


def kind_of(path: Path) -> Kind:
    """The content decides where it can, since suffixes lie."""
    with path.open("rb") as file:
        start = file.read(64)
    for signature, (found, hint) in _FOREIGN.items():
        if start.startswith(signature):
            raise TABLE_FORMAT.error(name=path.name, found=found, hint=hint)
    named = (SUFFIXES | _ALSO_READ).get(path.suffix.lower(), "csv")
    if start.startswith(b"PK\x03\x04"):
        return "xlsx"
    if start.startswith(b"PAR1\x15") or (named == "parquet" and start.startswith(b"PAR")):
        return "parquet"
    if b"".join(start.removeprefix(b"\xef\xbb\xbf").split()).startswith((b'{"', b'[{"')):
        return "jsonl"
    if named in ("xlsx", "parquet"):
        # Text under such a name is an export that was renamed; anything else is damage.
        return named if b"\0" in start and not start.startswith(b"\xff\xfe") else "csv"
    return named


def require_library(module: str, feature: str) -> None:
    if find_spec(module) is None:
        raise MISSING_EXTRA.error(feature=feature, package="'moorage[batch]'")


def open_table(
    path: Path,
    *,
    wanted: Collection[str] = (),
    sheet: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
) -> Table:
    """`wanted` are the columns that the prompt uses: evidence for delimiter, header and sheet."""
    keys = frozenset(map(column_key, wanted))
    try:
        _require_file(path)
        kind = kind_of(path)
        for (option, kinds), value in zip(
            _OPTIONS.items(), (sheet, encoding, delimiter), strict=True
        ):
            if value is not None and kind not in kinds:
                reason = f"it does not apply to {path.name}, whose format is {kind}."
                raise INVALID_OPTION.error(option=option, reason=reason, hint="Leave it out.")
        if kind == "parquet":
            require_library("pyarrow", "Reading Parquet")
            from moorage.tables.formats.parquet import ParquetTable

            return ParquetTable(path)
        if kind == "xlsx":
            require_library("openpyxl", "Reading xlsx")
            from moorage.tables.formats.xlsx_reader import open_sheet

            return open_sheet(path, keys, sheet)
        text = TextFile.of(path, encoding)
        if kind == "jsonl":
            return JsonTable(text)
        return DelimitedTable(text, keys, delimiter, usual="\t" if kind == "tsv" else ",")
    except OSError as error:
        raise FILE_UNREADABLE.error(path, cause=cause(error)) from error


def _require_file(path: Path) -> None:
    if not path.exists():
        raise PATH_NOT_FOUND.error(what=f"The input {path}", hint="Correct the path.")
    if not path.is_file():
        found = "is a folder" if path.is_dir() else "is a stream, which can be read only once"
        raise TABLE_FORMAT.error(name=path, found=found, hint="Save the rows in one file.")


def require_writable(path: Path) -> None:
    if (kind := SUFFIXES.get(path.suffix.lower())) is None:
        found = "has no suffix of a format that can be written"
        raise TABLE_FORMAT.error(name=path.name, found=found, hint=choices(path.suffix, SUFFIXES))
    if kind in _LIBRARIES:
        require_library(_LIBRARIES[kind], f"Writing {path.suffix}")
    try:
        target = Path(os.path.realpath(path))
        if not target.parent.is_dir():
            reason = f"there is no folder {target.parent}"
            raise TABLE_NOT_WRITTEN.error(output=path, reason=reason, hint=_ANOTHER)
        if target.exists() and not target.is_file():
            reason = "it is a folder" if target.is_dir() else "it is no plain file"
            raise TABLE_NOT_WRITTEN.error(output=path, reason=reason, hint=_ANOTHER)
        # Permission bits do not show a read-only mount.
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise _not_written(path, error) from error


def write_table(
    path: Path, source: Table, added: Sequence[AddedColumn], rows: Iterable[Row]
) -> None:
    """`rows` are the source's, or its first ones, in order, each followed by the added cells."""
    require_writable(path)
    names = [*source.columns, *(column.name for column in added)]
    kind = SUFFIXES[path.suffix.lower()]
    if kind != "jsonl" and any(column.kind == "json" for column in added):
        rows = _with_json_as_text(rows, len(source.columns), added)
    with _staged(path) as staged:
        match kind:
            case "csv":
                write_delimited(staged, source, names, rows, usual=",")
            case "tsv":
                write_delimited(staged, source, names, rows, usual="\t")
            case "jsonl":
                write_json_lines(staged, source, names, rows)
            case "parquet":
                from moorage.tables.formats.parquet import write_parquet

                write_parquet(staged, source, added, rows)
            case "xlsx":
                from moorage.tables.formats.xlsx_writer import write_workbook

                write_workbook(staged, names, rows)


def _with_json_as_text(
    rows: Iterable[Row], start: int, added: Sequence[AddedColumn]
) -> Iterator[Row]:
    """So that every cell of such a column parses, a string too."""
    places = {place for place, column in enumerate(added, start) if column.kind == "json"}
    for row in rows:
        yield [
            cell_json(cell) if place in places and cell is not None else cell
            for place, cell in enumerate(row)
        ]


@contextmanager
def _staged(path: Path) -> Iterator[Path]:
    """A file in a scratch folder beside the output. One that a killed run left is cleared first."""
    target = path.resolve()
    name = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
    scratch, lock = target.with_name(f".moorage-{name}.partial"), cache_root() / "locks" / name
    try:
        lock.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(mode=0o700)
            try:
                yield (staged := scratch / "table")
                with staged.open("rb+") as file:
                    os.fsync(file.fileno())
                if target.exists():
                    shutil.copymode(target, staged)
                staged.replace(target)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise _not_written(path, error) from error


def _not_written(path: Path, error: OSError) -> MoorageError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return TABLE_DISK_FULL.error(output=path)
    return TABLE_NOT_WRITTEN.error(output=path, reason=cause(error), hint=_ANOTHER)
