"""Read the path of a server's program, write its arguments, and search its log."""

import re
from collections.abc import Mapping
from pathlib import Path

from moorage.core.wording import shorten


def program_path(named: str) -> Path:
    """`Path` drops a leading ./, and a bare name would be looked up on the PATH."""
    return Path(named).absolute() if named.startswith(".") else Path(named).expanduser()


def as_arguments(flags: Mapping[str, object]) -> list[str]:
    """A flag whose value is True stands alone. One that is False or None is left out."""
    words = []
    for name, value in flags.items():
        if value is not None and value is not False:
            words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return words


def search_log(log: str, pattern: str) -> str:
    return shorten(found[0].strip()) if (found := re.search(pattern, log)) else ""
