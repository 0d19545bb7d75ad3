"""A text file and its encoding."""

import codecs
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Self, TextIO

import chardet

from moorage.catalog.problems.loading import invalid_option
from moorage.catalog.problems.table_files import TABLE_ENCODING

log = logging.getLogger(__name__)

MAX_ROW_CHARACTERS = 32_000_000
_NOT_PLAIN = re.compile(rb"[\0\x80-\xff]")
# Other code pages cannot be told apart by a few accents, so they need --encoding.
_RECOGNISED = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@dataclass(frozen=True, slots=True)
class TextFile:
    path: Path
    encoding: str

    @classmethod
    def of(cls, path: Path, encoding: str | None) -> Self:
        if encoding is None:
            return cls(path, _encoding_of(path))
        try:
            "a".encode(encoding)
        except (LookupError, ValueError):
            hint = "Use a name such as utf-8, utf-16, cp1252 or shift_jis."
            raise invalid_option("--encoding", f"'{encoding}' is no text encoding.", hint) from None
        return cls(path, codecs.lookup(encoding).name)

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """Skip any byte-order mark, and leave the line ends untranslated."""
        try:
            with self.path.open(encoding=self.encoding, newline="") as file:
                if file.read(1) != "\ufeff":
                    file.seek(0)
                yield file
        except UnicodeError as error:
            detail = str(error)
            if isinstance(error, UnicodeDecodeError):
                near = error.object[max(error.start - 30, 0) : error.end + 10]
                detail = f"see {repr(near)[1:]}"
            raise TABLE_ENCODING.error(
                self.path, name=self.path.name, encoding=self.encoding, detail=detail
            ) from error


def _encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        # Plain ASCII says nothing, and a file may have megabytes of it before its first accent.
        # The sample is short, so that a damaged byte later in UTF-8 is an error, not Windows-1252.
        blocks = filter(_NOT_PLAIN.search, iter(lambda: file.read(256), b""))
        sample = b"".join(islice(blocks, 2))
    found = chardet.detect(sample, include_encodings=_RECOGNISED)["encoding"]
    encoding = codecs.lookup(found or "utf-8").name
    if encoding == "cp1252":
        log.warning("Reading %s as Windows-1252. If it is not, give --encoding.", path.name)
    return encoding
