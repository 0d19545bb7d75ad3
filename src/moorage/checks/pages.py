"""Find every problem, and write the reference page that lists them."""

import functools
import importlib
import itertools
import pkgutil
from collections.abc import Iterator
from typing import get_args

from moorage.catalog.problem import Problem
from moorage.checks.logs.rules import log_rules
from moorage.core.findings import Category

# Every module-level `Problem` below these packages is found, so none is listed.
_CHECKS, _CATALOG = "moorage.checks", "moorage.catalog.problems"
_INTRODUCTION = """# Problems

A problem has the same code whether `check` finds it beforehand, the server runs into it, or
`explain` reads it in a log. To print one entry of this page:

```sh
moorage explain --code missing-shard
```

`make docs` generates this page from the source."""


def all_problems() -> list[Problem]:
    declared = [*_problems_in(_CHECKS), *_problems_in(_CATALOG)]
    return list(dict.fromkeys(declared + [rule.problem for rule in log_rules() if rule.problem]))


@functools.cache
def by_code() -> dict[str, Problem]:
    """Choose each code's general wording: one with an `about`, or else one that needs no facts."""
    ranked = sorted(
        all_problems(), key=lambda problem: (bool(problem.about), "{" not in problem.message)
    )
    return {problem.code: problem for problem in ranked}


@functools.cache
def find_problem(code: str) -> Problem:
    """Look a code up as `by_code` does, but import the check rules only if they are needed."""
    of_logs = (rule.problem for rule in log_rules() if rule.problem)
    of_catalog = (problem for problem in _problems_in(_CATALOG) if problem.about)
    problems = itertools.chain(of_logs, of_catalog)
    return next((each for each in problems if each.code == code), None) or by_code()[code]


def problems_page() -> str:
    parts, listed = [_INTRODUCTION], sorted(by_code().items())
    for category in get_args(Category):
        parts.append(f"## {category}")
        parts += (
            f"**`{code}`** ({problem.severity}). {problem.general_cause}\n"
            f"Fix: {problem.general_fix}"
            for code, problem in listed
            if problem.category == category
        )
    return "\n\n".join(parts) + "\n"


def _problems_in(package: str) -> Iterator[Problem]:
    for found in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        values = vars(importlib.import_module(found.name)).values()
        yield from (value for value in values if isinstance(value, Problem))
