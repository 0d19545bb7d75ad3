"""Install code/requirements.txt for a container's worker. Elsewhere, only warn if it is unmet."""

import logging
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from moorage.artifact.script import Script
from moorage.catalog.packages import ENGINE_LIBRARIES
from moorage.catalog.problems.handler import REQUIREMENTS_FAILED, REQUIREMENTS_UNMET
from moorage.core.wording import shorten, some
from moorage.handlers.failures import install_command

log = logging.getLogger(__name__)


def install_over(requirements: Path, folder: Path, *, for_script: bool) -> str:
    """Install into a new environment that inherits this one's packages, and return its Python.

    A pin can then replace transformers for a script without breaking the front. If there is no
    script, pins of the engine's libraries were meant for the stock image, and are left out.
    """
    log.info("Installing %s", requirements)
    venv.create(folder, symlinks=True)
    python = str(folder / "bin" / "python")
    (site,) = folder.glob("lib/python*/site-packages")
    inherited = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    lines = (f"import site; site.addsitedir({path!r})\n" for path in inherited)
    (site / "inherited.pth").write_text("".join(lines), "utf-8")
    listed = requirements if for_script else _without_engine_pins(requirements, folder)
    # A requirement may be a wheel that lies beside the file.
    done = _pip(python, requirements.parent, "install", "-r", str(listed))
    log.info("%s", done.stdout.rstrip())
    if done.returncode:
        output = done.stdout.strip().splitlines()
        errors = [line for line in output if line.lower().startswith("error")] or output[-1:]
        raise REQUIREMENTS_FAILED.error(requirements, cause=shorten(" ".join(errors), 800))
    if not for_script:
        # Another requirement may have brought older ones. pip removes only the new folder's.
        _pip(python, folder, "uninstall", "--yes", *ENGINE_LIBRARIES)
    return python


def warn_if_unmet(script: Script) -> None:
    unmet = []
    for wanted in filter(None, map(_requirement, _lines(script.requirements))):
        if wanted.marker and not wanted.marker.evaluate():
            continue
        try:
            if not wanted.specifier.contains(version := metadata.version(wanted.name), True):
                unmet.append(f"{wanted} (it has {version})")
        except metadata.PackageNotFoundError:
            unmet.append(str(wanted))
    if unmet:
        facts = {"names": some(unmet, 8), "command": install_command(script)}
        log.warning("%s", REQUIREMENTS_UNMET.finding(script.requirements, **facts))


def _pip(python: str, folder: Path, *arguments: str) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        [python, "-P", "-m", "pip", "--disable-pip-version-check", *arguments],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def _lines(requirements: Path) -> list[str]:
    return requirements.read_text("utf-8-sig", errors="replace").splitlines()


def _requirement(line: str) -> Requirement | None:
    try:
        return Requirement(line.partition(" #")[0].strip())
    except InvalidRequirement:
        return None  # This is a comment, an option or a path, which pip will handle.


def _without_engine_pins(requirements: Path, folder: Path) -> Path:
    kept = []
    for line in _lines(requirements):
        if (wanted := _requirement(line)) and canonicalize_name(wanted.name) in ENGINE_LIBRARIES:
            log.info("Not installing %s: with no script, Moorage uses its own", wanted)
        else:
            kept.append(line)
    (folder / "requirements.txt").write_text("\n".join(kept), "utf-8")
    return folder / "requirements.txt"
