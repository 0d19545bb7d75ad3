"""Read and write Parquet. Each written column gets a type that holds all its cells unchanged."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from moorage.catalog.problems.table_files import TABLE_DAMAGED, TABLE_EMPTY
from moorage.core.wording import cause
from moorage.tables.formats.cells import (
    FloatLiteral,
    cell_text,
    escape_surrogates,
    fits_float,
    to_python,
    unique_names,
)
from moorage.tables.formats.spool import Spool
from moorage.tables.table import AddedColumn, Row, Table

_MAX_ROWS, _BATCH_BYTES = 1024, 8 << 20
_TEXT = pa.string()
ARROW_TYPES = {
    "text": _TEXT,
    "json": _TEXT,
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "vector": pa.list_(pa.float64()),
}
_CONVERSION_ERRORS = (pa.ArrowException, ValueError, TypeError, OverflowError)


class ParquetTable:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._opened() as file:
            self.schema = file.schema_arrow
        self.columns: tuple[str, ...] = tuple(self.schema.names)
        if not self.columns:
            raise TABLE_EMPTY.error(name=path.name)

    def batches(self) -> Iterator[pa.RecordBatch]:
        with self._opened() as file:
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                # A column of images would make a full batch very large.
                fitting = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
                size = max(1, min(_MAX_ROWS, fitting))
                yield from file.iter_batches(size, row_groups=[index], use_threads=False)

    def rows(self) -> Iterator[Row]:
        for batch in self.batches():
            with self._reporting_damage():
                columns = [_cells(column) for column in batch.columns]
            yield from zip(*columns, strict=True)

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        with (
            self._path.open("rb") as raw,
            self._reporting_damage(),
            pq.ParquetFile(raw, buffer_size=1 << 16, pre_buffer=False) as file,
        ):
            yield file

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise TABLE_DAMAGED.error(
                name=self._path.name, kind="Parquet", cause=cause(error)
            ) from error


def _cells(column: pa.Array) -> list[Any]:
    cells: list[Any]
    try:
        cells = column.to_pylist()
    except (ValueError, OverflowError):
        # Python's dates hold neither nanoseconds nor a year beyond 9999.
        cells = column.cast(pa.string()).to_pylist()
    return cells


def write_parquet(
    path: Path, source: Table, added: Sequence[AddedColumn], rows: Iterable[Row]
) -> None:
    names = unique_names(
        [escape_surrogates(name) for name in (*source.columns, *(a.name for a in added))]
    )
    types = [ARROW_TYPES[column.kind] for column in added]
    # Parquet's own columns are copied as they are, since Python's values cannot hold every type.
    copied = _SourceColumns(source) if isinstance(source, ParquetTable) else None
    kept = list(copied.schema) if copied else []
    spool = Spool(path.with_name("rows"), (row[len(kept) :] for row in rows))
    if not copied:
        types = _infer_types(spool, len(source.columns)) + types
    types = _lossless_types(spool, types)
    fields = [field.with_name(name) for field, name in zip(kept, names, strict=False)]
    fields += map(pa.field, names[len(kept) :], types)
    schema = pa.schema(fields, copied.metadata if copied else None)
    with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        for batch in spool.batches():
            arrays = copied.take(len(batch)) if copied else []
            arrays += map(_array, zip(*batch, strict=True), types)
            writer.write_table(pa.Table.from_arrays(arrays, schema=schema))


class _SourceColumns:
    def __init__(self, source: ParquetTable) -> None:
        self.schema, self._batches = source.schema, source.batches()
        # Spark's metadata lists the columns, and would hide the added ones from it.
        metadata = self.schema.metadata or {}
        self.metadata = {key: metadata[key] for key in (b"pandas", b"geo") if key in metadata}
        self._rest: list[pa.RecordBatch] = []

    def take(self, count: int) -> list[pa.ChunkedArray]:
        while sum(map(len, self._rest)) < count:
            self._rest.append(next(self._batches))
        table = pa.Table.from_batches(self._rest)
        self._rest = table.slice(count).to_batches()
        return list(table.slice(0, count).columns)


def _columns(spool: Spool) -> Iterator[tuple[int, list[Any]]]:
    for batch in spool.batches():
        for index, cells in enumerate(zip(*batch, strict=True)):
            yield index, [to_python(cell) for cell in cells]


def _infer_types(spool: Spool, count: int) -> list[pa.DataType]:
    types = [pa.null()] * count
    for index, cells in _columns(spool):
        if index < count and types[index] != _TEXT:
            types[index] = _promote(types[index], cells)
    return [_TEXT if pa.types.is_null(found) else found for found in types]


def _promote(so_far: pa.DataType, cells: list[Any]) -> pa.DataType:
    with suppress(*_CONVERSION_ERRORS):
        found = pa.array(cells).type
        schemas = [pa.schema([("cell", each)]) for each in (so_far, found)]
        both = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        # Parquet cannot store an object with no keys.
        if "struct<>" not in str(both) and _round_trips(found, cells):
            return both
    return _TEXT


def _lossless_types(spool: Spool, types: list[pa.DataType]) -> list[pa.DataType]:
    """Replace any type that would change a cell with text."""
    verified = list(types)
    if any(each != _TEXT for each in types):
        for index, cells in _columns(spool):
            if verified[index] != _TEXT and not _round_trips(verified[index], cells):
                verified[index] = _TEXT
    return verified


def _round_trips(kind: pa.DataType, cells: list[Any]) -> bool:
    try:
        return all(map(_same, cells, pa.array(cells, kind).to_pylist()))
    except _CONVERSION_ERRORS:
        return False


def _same(cell: Any, stored: Any) -> bool:
    if isinstance(cell, bool) != isinstance(stored, bool):
        return False
    if isinstance(cell, float) and cell != cell:
        return bool(stored != stored)
    if isinstance(cell, FloatLiteral) and not fits_float(cell):
        return False
    if isinstance(stored, dict):
        return cell.keys() == stored.keys() and all(_same(cell[key], stored[key]) for key in cell)
    if isinstance(stored, list):
        return list(cell) == stored or all(map(_same, cell, stored))
    return bool(cell == stored)


def _array(cells: Sequence[Any], kind: pa.DataType) -> pa.Array:
    if kind == _TEXT:
        return pa.array(
            [None if c is None else escape_surrogates(cell_text(c)) for c in cells], kind
        )
    return pa.array([to_python(cell) for cell in cells], kind)
