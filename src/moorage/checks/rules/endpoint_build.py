"""Requirements that install, and then fail or drift where Databricks builds an image from them."""

import re
import sys
from collections.abc import Iterator

from moorage.catalog import packages
from moorage.catalog.problems import versions as problems
from moorage.checks.context import CheckContext
from moorage.checks.environment import Wanted, environment_of, installed_files, supplies, wanted_in
from moorage.checks.rules import rule
from moorage.core.findings import Finding
from moorage.core.wording import some

_PORTABLE = re.compile(r"GGML_NATIVE=(OFF|0|FALSE)", re.IGNORECASE)
_PREBUILT = re.compile(r"--only-binary|(-[fi]|--\S*index-url|--find-links).*(whl|wheels)")


def _built(context: CheckContext) -> list[Wanted]:
    return environment_of(context).wanted if context.deployment.target == "databricks" else []


def _named(lines: list[Wanted]) -> str:
    return some(dict.fromkeys(each.name for each in lines), 8)


@rule
def nothing_is_compiled_natively(context: CheckContext) -> Iterator[Finding]:
    if context.deployment.target != "databricks":
        return
    # With no list of its own, MLflow takes the notebook's packages.
    for file in installed_files(context) or context.requirements:
        if any(_PREBUILT.match(line.text) for line in file.lines):
            continue
        for wanted in wanted_in([file], None):
            text = wanted.line.text
            portable = ".whl" in text or _PORTABLE.search(text)
            if wanted.name in packages.NATIVELY_COMPILED and not portable:
                yield problems.NATIVE_BUILD.finding(wanted.line.location, package=wanted.name)


def _is_loose(wanted: Wanted) -> bool:
    bounded = any(bound.operator[0] in "=<~" for bound in wanted.requirement.specifier)
    return not bounded and not wanted.requirement.url


@rule
def requirements_are_pinned(context: CheckContext) -> Iterator[Finding]:
    wanted = _built(context)
    held = {each.name for each in wanted if not _is_loose(each)}
    if loose := [each for each in wanted if each.name not in held]:
        yield problems.UNPINNED.finding(loose[0].line.location, names=_named(loose))


@rule
def requirements_suit_a_server(context: CheckContext) -> Iterator[Finding]:
    wanted = environment_of(context).wanted if context.deployment.target else []
    if desktop := [each for each in wanted if each.name in packages.DESKTOP]:
        at = desktop[0].line.location
        yield problems.DESKTOP_REQUIREMENT.finding(at, names=_named(desktop))


@rule
def requirements_are_used(context: CheckContext) -> Iterator[Finding]:
    wanted = _built(context)
    modules = {each.module.partition(".")[0] for p in context.programs for each in p.imports}
    modules -= sys.stdlib_module_names
    used = {each.name for each in wanted if any(supplies(each.name, name) for name in modules)}
    # Without code, or beside a package whose needs are not known, anything may be in use.
    if not modules or not used <= {*packages.BRINGS, *packages.DESKTOP}:
        return
    flavors = (c.name.split(".") for p in context.programs for c in p.calls)
    used |= {parts[1].replace("_", "-") for parts in flavors if parts[0] == "mlflow" and parts[2:]}
    used = packages.with_brought({*used, "mlflow", *packages.ALWAYS})
    if "transformers" in used:
        used = packages.with_brought({*used, "moorage", *packages.USED_INDIRECTLY})
    # MLflow pins what it has seen imported, so a pinned line is taken at its word.
    if unused := [each for each in wanted if each.name not in used and _is_loose(each)]:
        yield problems.UNUSED.finding(unused[0].line.location, names=_named(unused))
