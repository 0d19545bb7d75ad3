"""Imports that nothing on the endpoint supplies."""

import sys
from collections.abc import Iterator
from pathlib import Path

from moorage.catalog import packages
from moorage.catalog.problem import Problem
from moorage.catalog.problems.versions import RELATIVE_IMPORT
from moorage.checks.context import CheckContext, Program
from moorage.checks.environment import (
    Environment,
    endpoint_imports,
    environment_of,
    files_brought,
    installed_files,
    supplies,
)
from moorage.checks.rules import NOT_CHECKED, as_warning, rule
from moorage.core.findings import Finding


@rule
def imports_are_supplied(context: CheckContext) -> Iterator[Finding]:
    environment = environment_of(context)
    if not environment.listed:
        return
    own = {part.partition(".")[0] for name in files_brought(context) for part in _parts(name)}
    seen = {"", "distutils", *sys.stdlib_module_names, *own}
    for program, imported in endpoint_imports(context):
        module = imported.module.partition(".")[0]
        if imported.guarded or module in seen or _lies_beside(program, module):
            continue
        seen.add(module)
        asked = (each.name for each in environment.wanted)
        if all(map(environment.lacks, packages.providers(module))) and not any(
            supplies(name, module) for name in asked
        ):
            yield _unsupplied(context, environment, program, module, imported.location)


@rule
def handler_imports_are_absolute(context: CheckContext) -> Iterator[Finding]:
    for imported in context.handler.imports if context.handler else ():
        if imported.module.startswith(".") and not imported.guarded:
            yield RELATIVE_IMPORT.finding(imported.location, module=imported.module)
            return


NO_FRAMEWORK = Problem(
    "script-import",
    "dependencies",
    "The code uses transformers' {name}, but neither {base} nor the requirements supply torch.",
    "Add torch to {file}: transformers does not bring it.",
)


@rule
def transformers_has_a_framework(context: CheckContext) -> Iterator[Finding]:
    environment = environment_of(context)
    if environment.open_ended or not environment.lacks("torch"):
        return
    for _, imported in endpoint_imports(context):
        name = imported.name or ""
        if imported.module == "transformers" and name.startswith(("pipeline", "AutoModel")):
            facts = {"name": name, "base": environment.name, "file": environment.file}
            yield NO_FRAMEWORK.finding(imported.location, **facts)
            return


def _parts(location: str) -> list[str]:
    """What a file makes importable: itself, and the packages that it lies in under code/."""
    if not location.endswith((".py", ".so", ".pyc")):
        return []
    _, code, inside = location.rpartition("/code/")
    return inside.split("/") if code else location.split("/")[-1:]


def _lies_beside(program: Program, module: str) -> bool:
    folder = Path(program.where).parent
    return any((folder / name).exists() for name in (module, f"{module}.py"))


IMPORT_UNSUPPLIED = Problem(
    "script-import",
    "dependencies",
    "The code imports {module}, which neither {base} nor the requirements supply.",
    "{hint}",
)


def _unsupplied(
    context: CheckContext, environment: Environment, program: Program, module: str, at: str
) -> Finding:
    package = packages.providers(module)[0]
    known = package in (*packages.BRINGS, *packages.SELDOM_BROUGHT) or module in packages.PROVIDERS
    what = f"The import of {module}"
    if not installed_files(context) and _lies_beside(program, "requirements.txt"):
        reason = "the requirements.txt beside the script was not among the paths."
        return NOT_CHECKED.finding(at, what=what, reason=reason, hint="Name the whole folder.")
    if environment.open_ended and (not known or package in packages.OFTEN_BROUGHT):
        reason = "no requirement has its name, but one of them may bring it."
        hint = f"Name its package in {environment.file}."
        return NOT_CHECKED.finding(at, what=what, reason=reason, hint=hint)
    hint = f"Add {package} to {environment.file}."
    if not known:
        hint = f"Add its package to {environment.file}, or ship {module}.py with the script."
    found = IMPORT_UNSUPPLIED.finding(at, module=module, base=environment.name, hint=hint)
    # Moorage may be installed over one of AWS's images.
    beneath = environment.is_moorage and package in packages.in_any_image()
    return found if known and not environment.open_ended and not beneath else as_warning(found)
