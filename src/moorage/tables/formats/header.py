"""Find the header row, which may be under a title or notes."""

import logging
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass

from moorage.core.wording import shorten
from moorage.tables.table import column_key

log = logging.getLogger(__name__)

SAMPLE_ROWS = 100
_MAX_NAME_LENGTH = 1000
# In a table this narrow, a line such as "Exported,2024-05-01" is as wide as the header.
_NARROW, _NOTES_ABOVE_NARROW = 2, 5


@dataclass(frozen=True, slots=True)
class HeaderMatch:
    position: int
    # How many of the wanted columns the row names.
    matches: int


def find_header(rows: Sequence[Sequence[str]], wanted: Set[str]) -> HeaderMatch | None:
    """`rows` are the first of a table, blank ones included. Return None if all are blank."""
    filled = [[index for index, cell in enumerate(row) if cell.strip()] for row in rows]
    used = [position for position, indices in enumerate(filled) if indices]
    if not used:
        return None
    left = min(filled[position][0] for position in used)
    extents = Counter(filled[position][-1] for position in used)
    right = max(extents, key=lambda extent: (extents[extent], extent))

    def is_title(position: int) -> bool:
        indices = filled[position]
        set_apart = position + 1 < len(rows) and not filled[position + 1]
        return indices[-1] < right and (indices == [left] or set_apart)

    def matches(position: int) -> int:
        names = (cell for cell in rows[position] if len(cell) < _MAX_NAME_LENGTH)
        return len(wanted & set(map(column_key, names))) if wanted else 0

    # A row under an equally full one is data, even if a cell of it reads like a wanted name.
    candidates, fullest = [], 0
    for position, indices in enumerate(filled):
        narrow = len(indices) <= _NARROW and position <= _NOTES_ABOVE_NARROW
        if indices and (len(indices) > fullest or narrow):
            candidates.append(position)
        fullest = max(fullest, len(indices)) if indices else 0
    best = max(candidates, key=lambda position: (matches(position), not is_title(position)))
    return HeaderMatch(best, matches(best))


def warn_of_title(name: str, rows: Sequence[Sequence[str]], header: HeaderMatch) -> None:
    above = [cell for row in rows[: header.position] for cell in row if cell.strip()]
    if above:
        title = shorten(" ".join(above), 80)
        log.warning("Leaving out what stands above the header of %s: %r", name, title)
