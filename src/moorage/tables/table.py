"""The interface of a table, its pandas implementation, and how column names are matched."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from moorage.catalog.problems.batching import UNKNOWN_COLUMN
from moorage.core.wording import shorten, some
from moorage.tables.formats.cells import to_python

# A cell is whatever its format gives: text, a number, a date, bytes, a list, or None.
Row = Sequence[Any]

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060"))
_PANDAS_DTYPES = {"integer": "Int64", "number": "Float64", "boolean": "boolean"}


class Table(Protocol):
    @property
    def columns(self) -> tuple[str, ...]:
        """The names as the user wrote them, which may repeat, be empty or have stray spaces."""

    def rows(self) -> Iterator[Row]:
        """Read from the first row again, in constant memory. Each row has a cell per column."""


@dataclass(frozen=True, slots=True)
class AddedColumn:
    """A column that `batch` adds. Any cell may be None; one of kind `json` is JSON-like data."""

    name: str
    kind: Literal["text", "integer", "number", "boolean", "vector", "json"] = "text"


class DataFrameTable:
    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self.columns = tuple(map(str, frame.columns))

    def rows(self) -> Iterator[Row]:
        import pandas

        for row in self._frame.itertuples(index=False, name=None):
            yield [None if pandas.isna(cell) is True else cell for cell in map(to_python, row)]

    def with_columns(self, added: Sequence[AddedColumn], rows: Iterable[Row]) -> Any:
        """Return a copy of the frame with the added columns. Its index is kept."""
        import pandas

        cells = [row[len(self.columns) :] for row in rows]
        frame = self._frame.iloc[: len(cells)].copy()
        for index, column in enumerate(added):
            values = pandas.Series([row[index] for row in cells], index=frame.index, dtype=object)
            # The column stays an object column if a number does not fit the dtype.
            frame[column.name] = values.astype(
                _PANDAS_DTYPES.get(column.kind, object), errors="ignore"
            )
        return frame


def column_key(name: str) -> str:
    """Normalise a name, ignoring case, spacing and invisible characters."""
    visible = unicodedata.normalize("NFC", name.translate(_INVISIBLE))
    return " ".join(visible.casefold().split())


def find_column(name: str, columns: Sequence[str]) -> int:
    """An exact spelling wins over one that differs in case or spaces."""
    found = [index for index, column in enumerate(columns) if column == name] or [
        index for index, column in enumerate(columns) if column_key(column) == column_key(name)
    ]
    if len(found) == 1:
        return found[0]
    if found:
        numbers = some((index + 1 for index in found), 10)
        reason = f"'{name}' could mean any of the columns {numbers}."
        raise UNKNOWN_COLUMN.error(reason=reason, hint="Rename all but one of them.")
    hint = f"The columns are: {some((repr(column) for column in columns), 50)}."
    if re.search(r"""["':\n]""", name):
        hint += " For braces that are only text, write {{ and }}."
    raise UNKNOWN_COLUMN.error(reason=f"There is no column '{shorten(name, 80)}'.", hint=hint)


def with_unique_names(added: Sequence[AddedColumn], columns: Sequence[str]) -> list[AddedColumn]:
    """Rename `output` to `output_2` if the table has that column already, in any spelling."""
    taken, result = {column_key(column) for column in columns}, []
    for column in added:
        name, count = column.name, 1
        while column_key(name) in taken:
            count += 1
            name = f"{column.name}_{count}"
        taken.add(column_key(name))
        result.append(AddedColumn(name, column.kind))
    return result
