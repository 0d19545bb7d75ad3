"""The log rules. Every module-level `LogRule` in this package is found, so none is listed."""

import functools
import importlib
import pkgutil

from moorage.checks.logs.rule import LogRule


@functools.cache
def log_rules() -> list[LogRule]:
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    values = (value for name in names for value in vars(importlib.import_module(name)).values())
    return [value for value in values if isinstance(value, LogRule)]
