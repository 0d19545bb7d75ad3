"""Keep a locked file pointing at where its packages come from."""

import re
from collections.abc import Iterator
from pathlib import Path

from moorage.checks.requirements import implied_requirement, read_requirements, requirement_line

_INCLUDE = re.compile(r"(?:-[rc]|--requirement|--constraint)[ =]*(.+)")
_SOURCE = re.compile(r"-[if]|--((extra-)?index-url|no-index|find-links|trusted-host)\b")
_WHEEL_URL = re.compile(r"\S+ @ (https?://\S+\.whl)(#\S*)?")


def with_sources(locked: bytes, written: Path) -> bytes:
    """Without its index, a private package would be looked for on PyPI, where anyone may own it.

    The lines are copied as written: uv's own would name this machine's mirror too.
    """
    lines = dict.fromkeys(_source_lines(written, set()))
    return "".join(f"{line}\n" for line in lines).encode() + locked


def from_folder(locked: bytes, wheels: str) -> bytes:
    """For when every wheel lies in `wheels`, so that no URL is needed."""
    lines = [f"--find-links {wheels}"]
    for line in locked.decode().splitlines():
        url = _WHEEL_URL.fullmatch(line)
        pin = url and implied_requirement(requirement_line(url[1], wheels))
        lines.append(str(pin or line))
    return "".join(f"{line}\n" for line in lines).encode()


def _source_lines(file: Path, seen: set[Path]) -> Iterator[str]:
    if file.resolve() in seen or not file.is_file():
        return
    seen.add(file.resolve())
    for line in read_requirements(file.read_bytes(), file.name).lines:
        if included := _INCLUDE.fullmatch(line.text):
            yield from _source_lines(file.parent / included[1], seen)
        elif _SOURCE.match(line.text):
            yield line.text
