"""Carry a cell of one format into another without changing what it says."""

import base64
import json
import math
import re
from collections.abc import Mapping, Sequence
from datetime import date, time
from decimal import Decimal
from typing import Any, Self

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SIGN_OR_NUMBER = re.compile(r"[+-](?:[.,]?[0-9][0-9.,]*+(?:[eE][+-]?[0-9]+)?%?)?")
_quoted = json.JSONEncoder(ensure_ascii=False).encode


class FloatLiteral(float):
    """A number that remembers its spelling, such as 1.10 or more digits than a float holds."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number

    def __getnewargs__(self) -> tuple[Any]:
        return (self.spelling,)

    def __repr__(self) -> str:
        return self.spelling


class FormattedInteger(int):
    number_format: str


class FormattedFloat(float):
    number_format: str


class PaddedNumber(str):
    """Text such as 007, which the workbook stores as a number with a format."""

    number: int
    number_format: str


class UncalculatedFormula(str):
    """The text of a formula whose result the workbook does not hold."""


class ErrorValue(str):
    """Such as #N/A, which stands where a formula found no value."""


def fits_float(number: float | Decimal) -> bool:
    return Decimal(str(number)) == Decimal(repr(float(number)))


def looks_like_formula(text: str) -> bool:
    return text.startswith(_FORMULA_STARTS) and not _SIGN_OR_NUMBER.fullmatch(text)


def plain(cell: Any) -> Any:
    """Python's own value for one of NumPy's."""
    return cell.tolist() if hasattr(cell, "tolist") else cell


def encodable(text: str) -> str:
    """UTF-8 has no lone surrogates, so each is spelled out as \\udXXX."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def cell_text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell
    match cell := plain(cell):
        case None:
            return ""
        case bool() | list() | tuple() | Mapping():
            return cell_json(cell)
        case date() | time():
            return cell.isoformat()
        case bytes() | bytearray():
            return base64.b64encode(cell).decode()
        case Decimal():
            return f"{cell:f}"
    return str(cell)


def cell_json(cell: Any) -> str:
    """Unlike json.dumps, this keeps every digit of a decimal and the spelling of a number."""
    match cell := plain(cell):
        case str() | bool() | None:
            return _quoted(cell)
        case FloatLiteral() | int():
            return str(cell)
        case float() | Decimal() if math.isfinite(cell):
            return cell_text(cell)
        case float() | Decimal() if math.isnan(cell):
            return "null"
        case list() | tuple():
            return f"[{', '.join(map(cell_json, cell))}]"
        case Mapping():
            pairs = (f"{_quoted(cell_text(key))}: {cell_json(cell[key])}" for key in cell)
            return f"{{{', '.join(pairs)}}}"
    return _quoted(cell_text(cell))


def distinct(names: Sequence[str]) -> list[str]:
    """For formats that find a cell by its name: a repeated `note` becomes `note_2`."""
    taken = set(names)
    counts: dict[str, int] = {}
    result = []
    for name in names:
        counts[name] = counts.get(name, 0) + 1
        if counts[name] > 1:
            while (renamed := f"{name}_{counts[name]}") in taken:
                counts[name] += 1
            taken.add(name := renamed)
        result.append(name)
    return result
