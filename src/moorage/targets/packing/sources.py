"""Keep a locked file pointing at where its packages come from."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from moorage.checks.requirements import (
    holds_password,
    implied_requirement,
    read_requirements,
    requirement_line,
)
from moorage.checks.rules import as_warning
from moorage.checks.rules.requirement_lines import LOCAL_REQUIREMENT, PASSWORD_IN_REQUIREMENTS
from moorage.core.findings import Finding
from moorage.targets.packing.contents import Files

_INCLUDE = re.compile(r"(?:-[rc]|--requirement|--constraint)[ =]*(.+)")
_SOURCE = re.compile(r"-[if]|--((extra-)?index-url|no-index|find-links|trusted-host)\b")
_FOLDER = re.compile(r"(?:-f|--find-links)[ =]*([^:$/ =][^:]*)")
_WHEEL_URL = re.compile(r"\S+ @ (https?://[^\s?#]+\.whl)([?#]\S*)?")
# A larger text file beside a script is its data.
_LARGEST_LIST = 200_000


def with_sources(locked: bytes, written: Path) -> bytes:
    """Without its index, a private package would be looked for on PyPI, where anyone may own it.

    The lines are copied as written: uv's own would name this machine's mirror too.
    """
    lines = dict.fromkeys(_source_lines(written, written.parent, set()))
    return "".join(f"{line}\n" for line in lines).encode() + locked


def from_folder(locked: bytes, wheels: str) -> bytes:
    """For when every wheel lies in `wheels`, so that no URL is needed."""
    lines = [f"--find-links {wheels}"]
    for line in locked.decode().splitlines():
        url = _WHEEL_URL.fullmatch(line)
        pin = url and implied_requirement(requirement_line(url[1], wheels))
        lines.append(str(pin or line))
    return "".join(f"{line}\n" for line in lines).encode()


def faults(files: Files) -> Iterator[Finding]:
    """Of the lists as they are packed, since `check` does not follow `-r`."""
    for name, file in files.items():
        if not (name.startswith("code/") and name.endswith(".txt")):
            continue
        if isinstance(file, Path) and file.stat().st_size > _LARGEST_LIST:
            continue
        content = file if isinstance(file, bytes) else file.read_bytes()
        for line in read_requirements(content, name).lines:
            if holds_password(line.text):
                yield PASSWORD_IN_REQUIREMENTS.finding(line.location)
            elif name == "code/requirements.txt" and (link := _folder(line.text)):
                packed = os.path.normpath(f"code/{link}")
                if not any(f"{each}/".startswith(f"{packed}/") for each in files):
                    yield as_warning(LOCAL_REQUIREMENT.finding(line.location, line=line.text))


def _folder(line: str) -> str | None:
    """The relative path that a `--find-links` names."""
    found = _FOLDER.fullmatch(line)
    return found[1].strip("'\"") if found else None


def _source_lines(file: Path, top: Path, seen: set[Path]) -> Iterator[str]:
    if file.resolve() in seen or not file.is_file():
        return
    seen.add(file.resolve())
    for line in read_requirements(file.read_bytes(), file.name).lines:
        if included := _INCLUDE.fullmatch(line.text):
            yield from _source_lines(file.parent / included[1], top, seen)
        elif (link := _folder(line.text)) and file.parent != top and (file.parent / link).exists():
            yield f"--find-links {shlex.quote(os.path.relpath(file.parent / link, top))}"
        elif _SOURCE.match(line.text):
            yield line.text
