"""The rules of `check`, a module for each family.

A rule is a function marked `@rule` that reads a `CheckContext` and yields findings. The `Problem`
that words a finding stands directly above it. Every module here is imported, so nothing lists them.
"""

import difflib
import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import replace

from moorage.catalog.platforms import Platform
from moorage.catalog.problem import Problem
from moorage.checks.context import CheckContext
from moorage.core.findings import Finding

# A module of rules can import from here what every rule needs.
__all__ = [
    "NOT_CHECKED",
    "CheckContext",
    "Finding",
    "Problem",
    "as_warning",
    "closest",
    "platform_rule",
    "rule",
]

Rule = Callable[[CheckContext], Iterable[Finding]]

_RULES: list[Rule] = []


def rule(function: Rule) -> Rule:
    _RULES.append(function)
    return function


def platform_rule(platform: Platform) -> Callable[[Rule], Rule]:
    """Mark a rule that runs only when the model is to be deployed on this platform."""

    def register(function: Rule) -> Rule:
        @functools.wraps(function)
        def on_platform(context: CheckContext) -> Iterable[Finding]:
            return function(context) if context.deployment.target == platform.name else ()

        return rule(on_platform)

    return register


def all_rules() -> list[Rule]:
    """Import every rule module. Rules are ordered by module name, and then as they are written."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return sorted(_RULES, key=lambda each: each.__module__)


NOT_CHECKED = Problem(
    "not-checked",
    "settings",
    "{what} could not be checked: {reason}",
    "{hint}",
    "note",
    about="Something could not be checked, so the absence of a finding says nothing about it.",
    remedy="Give `check` what the note asks for, and run it again.",
)


def as_warning(finding: Finding, *, when: object = True) -> Finding:
    """Lower a finding to a warning, for a failure that is likely but not certain."""
    return replace(finding, severity="warning") if when else finding


def closest(name: object, known: Iterable[str], cutoff: float = 0.85) -> str | None:
    """The known name that `name` is probably a misspelling of."""
    return next(iter(difflib.get_close_matches(str(name)[:100], known, 1, cutoff)), None)
