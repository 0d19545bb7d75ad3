"""Every function marked `@rule` in a module of this package runs on each check."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable

from moorage.checks.context import CheckContext
from moorage.core.findings import Finding

Rule = Callable[[CheckContext], Iterable[Finding]]

_RULES: list[Rule] = []


def rule(function: Rule) -> Rule:
    _RULES.append(function)
    return function


def all_rules() -> list[Rule]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return sorted(_RULES, key=lambda each: each.__module__)
