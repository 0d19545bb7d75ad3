"""Read and write JSON Lines. A JSON array of objects is read too."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any, TextIO

from moorage.catalog.problems.table_files import INVALID_JSON_ROW, ROW_TOO_LONG, TABLE_EMPTY
from moorage.core.findings import MoorageError
from moorage.core.wording import shorten
from moorage.tables.formats.cells import FloatLiteral, cell_json, unique_names
from moorage.tables.formats.text import MAX_ROW_CHARACTERS, TextFile
from moorage.tables.table import Row, Table

_CHUNK = 1 << 16
# Files that were joined end to end have a byte-order mark in the middle.
_GAP = re.compile(r"[\s,\ufeff]*")
_MAX_TOKEN_LENGTH = len(r"\ud83d\ude00")
_MAX_COLUMNS = 16_384


def _number(literal: str) -> float:
    number = float(literal)
    return number if repr(number) == literal else FloatLiteral(literal)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it has the key {shorten(key, 80)!r} twice")
    return found


_DECODER = json.JSONDecoder(
    parse_float=_number, parse_constant=FloatLiteral, object_pairs_hook=_object
)


class _ObjectReader:
    """Decodes one object at a time, since a whole array may be on one line."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._buffer, self._offset, self._lines_before = "", 0, 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        in_array = False
        while character := self._peek():
            if character == "{":
                yield self._decode()
            elif character == ("]" if in_array else "["):
                in_array = not in_array
                self._offset += 1
            else:
                found = self._buffer[self._offset : self._offset + 40].splitlines()[0]
                raise self.invalid(f"found {found!r}")
        if in_array:
            raise self.invalid("the file ends before its array does")

    def invalid(self, cause: str) -> MoorageError:
        return INVALID_JSON_ROW.error(self._path, line=self._line(), cause=cause)

    def _line(self) -> int:
        return self._lines_before + self._buffer.count("\n", 0, self._offset) + 1

    def _read_more(self) -> bool:
        rest = self._buffer[self._offset :]
        if len(rest) >= MAX_ROW_CHARACTERS:
            raise ROW_TOO_LONG.error(self._path, line=self._line(), most=MAX_ROW_CHARACTERS)
        more = self._file.read(min(max(_CHUNK, len(rest)), MAX_ROW_CHARACTERS - len(rest)))
        self._lines_before = self._line() - 1
        self._buffer, self._offset = rest + more, 0
        return bool(more)

    def _peek(self) -> str:
        while True:
            if gap := _GAP.match(self._buffer, self._offset):
                self._offset = gap.end()
            if self._offset < len(self._buffer) or not self._read_more():
                return self._buffer[self._offset : self._offset + 1]

    def _decode(self) -> dict[str, Any]:
        while True:
            try:
                found, self._offset = _DECODER.raw_decode(self._buffer, self._offset)
                return dict(found)
            except json.JSONDecodeError as error:
                at_end = len(self._buffer) - error.pos <= _MAX_TOKEN_LENGTH
                near = self._buffer[max(error.pos - 20, self._offset) : error.pos + 20]
                if not ((at_end or error.msg.startswith("Unterminated")) and self._read_more()):
                    raise self.invalid(f"{error.msg.removesuffix(' at')} near {near!r}") from error
            except (ValueError, RecursionError) as error:
                raise self.invalid(str(error)) from error


class JsonTable:
    """Its columns are the keys of all rows, so opening reads the whole file."""

    def __init__(self, text: TextFile) -> None:
        self._text = text
        keys: dict[str, None] = {}
        with text.open() as file:
            for record in (objects := _ObjectReader(file, text.path)):
                keys.update(dict.fromkeys(record))
                if len(keys) > _MAX_COLUMNS:
                    raise objects.invalid(f"the rows so far have over {_MAX_COLUMNS:,} keys")
        if not keys:
            raise TABLE_EMPTY.error(name=text.path.name)
        self.columns = tuple(keys)

    def records(self) -> Iterator[dict[str, Any]]:
        with self._text.open() as file:
            yield from _ObjectReader(file, self._text.path)

    def rows(self) -> Iterator[Row]:
        return (list(map(record.get, self.columns)) for record in self.records())


def write_json_lines(path: Path, source: Table, names: Sequence[str], rows: Iterable[Row]) -> None:
    keys = [cell_json(name) for name in unique_names(names)]
    own = set(source.columns)
    originals = source.records() if isinstance(source, JsonTable) else repeat(own)
    # In a JSON string, the backslash form of a lone surrogate is its exact escape.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        for row, present in zip(rows, originals, strict=False):
            pairs = (
                f"{key}: {cell_json(cell)}"
                for name, key, cell in zip(names, keys, row, strict=True)
                if cell is not None or name in present or name not in own
            )
            file.write(f"{{{', '.join(pairs)}}}\n")
