"""Lines of a requirements file that pip cannot install on the endpoint."""

import posixpath
import re
import sys
from collections.abc import Iterator
from os.path import exists

from moorage.catalog import packages
from moorage.catalog.problem import Problem
from moorage.checks.context import CheckContext, RequirementLine, Requirements
from moorage.checks.environment import (
    Wanted,
    environment_of,
    files_brought,
    installed_files,
    wanted_in,
)
from moorage.checks.requirements import holds_password, is_archive
from moorage.checks.rules import NOT_CHECKED, as_warning, rule
from moorage.core.findings import Finding
from moorage.core.wording import shorten

_OPTION = re.compile(
    r"-[cefir]|--(index-url|extra-index-url|no-index|constraint|requirement|editable|find-links"
    r"|no-binary|only-binary|prefer-binary|require-hashes|pre|trusted-host|use-feature)\b"
)
_OTHER_INDEX = re.compile(r"-[fi]|--(index-url|extra-index-url|find-links)")
_PATH = re.compile(r"file:|[/~.]|[A-Za-z]:[\\/]|dbfs:")
_URL = re.compile(r"[a-z+]+://|git\+")
_CONDA_BUILD = re.compile(r"^\s*- *([\w-]+=[\d.]+)\+(\w+)", re.MULTILINE)


INVALID_REQUIREMENT = Problem(
    "invalid-requirement",
    "dependencies",
    "pip cannot install '{line}': {reason}.",
    "{hint}",
    about="A line of the requirements cannot be installed, so the endpoint never starts.",
    remedy="Write one published package a line, as name==version.",
)


def _invalid(line: RequirementLine, reason: str, hint: str) -> Finding:
    text = shorten(line.shown, 120)
    return INVALID_REQUIREMENT.finding(line.location, line=text, reason=reason, hint=hint)


@rule
def pip_takes_each_line(context: CheckContext) -> Iterator[Finding]:
    for file in installed_files(context):
        # pip fills in ${VARIABLES}, whose values are not known here.
        for line in (line for line in file.lines if "${" not in line.text):
            url = line.requirement.url if line.requirement else None
            target = url or re.sub(r"^(-e|--editable)[ =]*", "", line.text)
            if target.startswith("-"):
                yield from _option(line)
            elif line.requirement and not url:
                continue
            elif _PATH.match(target) or (_is_relative(target) and not _URL.match(target)):
                yield from _path(context, file, line, target)
            elif not _URL.match(target):
                yield _invalid(line, "it is not a requirement", _correction(line.shown))


def _is_relative(target: str) -> bool:
    return is_archive(target) or bool(re.fullmatch(r"[\w.-]+/[\w./-]*", target))


def _option(line: RequirementLine) -> Iterator[Finding]:
    if not _OPTION.match(line.text):
        yield _invalid(line, "a requirements file has no such option", "Remove it.")
    elif line.text.startswith(("-r", "--requirement")):
        facts = {"reason": "it names another file.", "hint": "Add that file to the paths."}
        yield NOT_CHECKED.finding(line.location, what=f"'{line.shown}'", **facts)


LOCAL_REQUIREMENT = Problem(
    "local-requirement",
    "dependencies",
    "'{line}' names a path on the machine that wrote it, which the endpoint does not have.",
    "Write name==version (`pip list --format=freeze` does), or ship the wheel beside the file.",
    about="A requirement names a local path, as `pip freeze` writes in a conda environment.",
)


def _path(
    context: CheckContext, file: Requirements, line: RequirementLine, target: str
) -> Iterator[Finding]:
    path = re.sub(r"^file:(//)?", "", target)
    if path.startswith("/opt/ml/"):
        return
    found = LOCAL_REQUIREMENT.finding(line.location, line=shorten(line.shown, 120))
    if path.startswith(("/Volumes/", "/dbfs/", "dbfs:", "/Workspace/")):
        yield as_warning(found)
    elif re.match(r"[/~]|[A-Za-z]:", path):
        yield found
    elif file.where.endswith(".txt"):
        beside = posixpath.normpath(posixpath.join(posixpath.dirname(file.where), path))
        shipped = (posixpath.normpath(name) + "/" for name in files_brought(context))
        if not exists(beside) and not any(name.startswith(beside + "/") for name in shipped):  # noqa: PTH110
            yield found


def _correction(text: str) -> str:
    if found := re.match(r"[!%]?pip3? install +(.+)", text):
        return f"Leave out the command, and write one package a line: {shorten(found[1], 80)}"
    if found := re.fullmatch(r"([\w.-]+)(?: *[=:] *| +)(\d[\w.]*)(=\S+)?", text):
        return f"Write {found[1]}=={found[2]}."
    return "Write one package a line, as name==version, with no quotes or commas."


PASSWORD_IN_REQUIREMENTS = Problem(
    "password-in-requirements",
    "dependencies",
    "A URL holds a password or token, which whoever may read the model's files could read too.",
    "Write ${{NAME}} in its place, and set NAME where it is installed: pip fills it in.",
    "warning",
    about="A requirements file with a password in a URL travels with the model.",
    remedy="Write `${NAME}` in its place, and set that variable where it is installed.",
)


@rule
def no_password_is_shipped(context: CheckContext) -> Iterator[Finding]:
    for file in installed_files(context):
        for line in file.lines:
            if holds_password(line.text):
                yield PASSWORD_IN_REQUIREMENTS.finding(line.location)


@rule
def packages_exist(context: CheckContext) -> Iterator[Finding]:
    python = environment_of(context).python
    for file in installed_files(context):
        other_index = any(_OTHER_INDEX.match(line.text) for line in file.lines)
        for wanted in wanted_in([file], python):
            if wanted.line.requirement and not wanted.requirement.url:
                yield from _unpublished(wanted, other_index)


def _unpublished(wanted: Wanted, other_index: bool) -> Iterator[Finding]:
    name, line = wanted.name, wanted.line
    if right := packages.MISNAMED.get(name):
        yield _invalid(line, f"the package is published as {right}", f"Write {right}.")
    elif name in (*sys.stdlib_module_names, "python") and name not in packages.BACKPORTS:
        found = _invalid(line, "it is part of Python", "Remove the line.")
        # Someone may have published a package of the same name.
        yield found if name in packages.NEVER_PUBLISHED else as_warning(found)
    elif name in packages.NOT_FOR_LINUX or name.startswith("pyobjc-"):
        yield _invalid(line, "it is not made for Linux", "Remove the line.")
    elif wanted.pin and wanted.pin.local and not other_index:
        hint = f"Write {name}=={wanted.pin.public}, or add its --extra-index-url."
        # It passes where that very build is installed already.
        yield as_warning(_invalid(line, f"PyPI has no +{wanted.pin.local} builds", hint))


CONDA_BUILD_ABSENT = Problem(
    "invalid-requirement",
    "dependencies",
    "conda cannot install {pin}+{build}: its channels have no version with that suffix.",
    "Write {pin}.",
)


@rule
def conda_has_the_builds(context: CheckContext) -> Iterator[Finding]:
    if context.mlflow and (entry := context.mlflow.snapshot.files.get("conda.yaml")):
        at = context.mlflow.snapshot.where("conda.yaml")
        for pin, build in _CONDA_BUILD.findall((entry.content or b"").decode(errors="replace")):
            yield CONDA_BUILD_ABSENT.finding(at, pin=pin, build=build)
