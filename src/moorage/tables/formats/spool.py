"""Rows kept on disk, for formats whose header depends on every row."""

import pickle
from collections.abc import Iterable, Iterator
from pathlib import Path

from moorage.tables.table import Row

_MAX_ROWS, _MAX_BYTES = 8192, 8 << 20


class Spool:
    def __init__(self, path: Path, rows: Iterable[Row]) -> None:
        self._path = path
        with path.open("wb") as file:
            for row in rows:
                pickle.dump(tuple(row), file)
            self._size = file.tell()

    def batches(self) -> Iterator[list[Row]]:
        with self._path.open("rb") as file:
            while (start := file.tell()) < self._size:
                batch: list[Row] = []
                end = min(start + _MAX_BYTES, self._size)
                while len(batch) < _MAX_ROWS and file.tell() < end:
                    batch.append(pickle.load(file))
                yield batch

    def rows(self) -> Iterator[Row]:
        return (row for batch in self.batches() for row in batch)
