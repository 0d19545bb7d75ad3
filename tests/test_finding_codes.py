"""Every finding code is named in some test."""

import re
from pathlib import Path

from moorage.checks.registry import by_code

TESTS = Path(__file__).parent
WORD = re.compile(r"[\w-]+")


def test_every_code_is_named_in_a_test():
    """The compatibility tests list every code without provoking it, so they do not count."""
    files = [*TESTS.rglob("*.py"), *TESTS.rglob("*.toml")]
    counted = (path for path in files if not path.is_relative_to(TESTS / "compatibility"))
    named = {word for path in counted for word in WORD.findall(path.read_text("utf-8"))}
    assert sorted(by_code().keys() - named) == []
