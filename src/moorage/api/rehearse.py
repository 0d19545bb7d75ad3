"""`moorage.rehearse`: run a package on this machine as its platform will."""

import os
import platform
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from moorage.api.check import given_deployment
from moorage.api.options import PathLike, invalid_option
from moorage.api.report import Report, ignored_codes, without
from moorage.artifact.locate import fetch, is_hub_id
from moorage.artifact.package import read_manifest, require_intact
from moorage.catalog.instances import INSTANCES, Instance, find_instance
from moorage.catalog.problems.files import PATH_NOT_FOUND
from moorage.catalog.problems.loading import INVALID_OPTION
from moorage.checks.context import CheckContext, Deployment
from moorage.checks.gather import gather
from moorage.checks.run import run_rules
from moorage.core.findings import MoorageError
from moorage.core.options import ModelOptions
from moorage.core.wording import choices
from moorage.targets.rehearsal import answers
from moorage.targets.rehearsal.bodies import given_body
from moorage.targets.rehearsal.course import Course, run_course
from moorage.targets.rehearsal.sandbox import Sandbox
from moorage.targets.rehearsal.stage import Body, Scene, port_for

_QEMU = "qemu-x86_64"
# The caller's mistakes and Moorage's own. Any other error is a finding about the package.
_RAISED = ("invalid-option", "path-not-found", "internal-error")


@dataclass(frozen=True, slots=True)
class Rehearsal(Report):
    """A figure is None if the run did not get that far, or if the target has no such limit."""

    server: str | None = None
    # Parsed if it is JSON, and otherwise text.
    answer: Any = None
    startup_seconds: float | None = None
    latency_seconds: float | None = None
    peak_memory: int | None = None
    startup_limit: int | None = None
    latency_limit: int | None = None
    memory_limit: int | None = None
    # Each way in which this run was not the real target.
    differences: tuple[str, ...] = ()
    log: str = ""


def rehearse(
    package: PathLike,
    *,
    target: str | None = None,
    instance: str | None = None,
    container: str | None = None,
    runtime: str | None = None,
    env: Mapping[str, str] | Sequence[str] = (),
    payload: PathLike | Mapping[str, Any] | None = None,
    ignore: str | Sequence[str] = (),
    cpu: str | None = None,
) -> Rehearsal:
    """Start `package` in a clean environment, send it a request, and judge the answer.

    It runs the package's code. `cpu` is one of qemu's models, such as Haswell.
    """
    name, ignored, emulator = os.fspath(package), ignored_codes(ignore), _emulator(cpu)
    given = given_deployment(target, instance, container, runtime, env, payload)
    body = given_body(given)
    try:
        result = _rehearse(name, given, body, emulator)
    except MoorageError as error:
        if error.finding.code in _RAISED:
            raise
        result = Rehearsal((error.finding,))
    return replace(result, findings=without(ignored, result.findings))


def _rehearse(
    name: str, given: Deployment, body: Body | None, emulator: tuple[str, ...]
) -> Rehearsal:
    top = _top(name)
    if manifest := read_manifest(top):
        require_intact(top, manifest, thorough=True)
    context = gather([name], given, ModelOptions(name))
    target = context.deployment.target = context.deployment.target or "sagemaker"
    if manifest and manifest.target != target:
        hint = f"This package is for {manifest.target}. Pack the model again for {target}."
        raise invalid_option("target", target, hint)
    instance = _instance(context)
    with TemporaryDirectory(prefix="moorage-", ignore_cleanup_errors=True) as scratch:
        sandbox = Sandbox.probed(Path(scratch))
        scene = Scene(top, manifest, context, sandbox, port_for(sandbox), emulator)
        course = run_course(scene, body, run_rules(context), instance)
    return _result(course, target, instance)


def _result(course: Course, target: str, instance: Instance | None) -> Rehearsal:
    outcome = course.outcome
    reply = next((reply for reply in outcome.replies[:1] if reply.status == 200), None)
    return Rehearsal(
        tuple(course.findings),
        course.server,
        # NaN stays a word, so that the report is valid JSON.
        answers.parsed(reply.content, str) if reply else None,
        outcome.startup,
        reply.seconds if reply else None,
        outcome.peak_memory,
        answers.STARTUP_SECONDS.get(target),
        answers.REQUEST_SECONDS[target],
        instance.ram if instance else None,
        tuple(course.differences),
        outcome.log.decode(errors="replace"),
    )


def _top(name: str) -> Path:
    if is_hub_id(name):
        hint = "To rehearse a Hub model, make a package of it with `moorage pack`."
        raise PATH_NOT_FOUND.error(what=f"The package '{name}'", hint=hint)
    if not (top := fetch(name, code=True)).is_dir():
        reason, hint = f"{name} is a model, and no package.", "Make one with `moorage pack`."
        raise INVALID_OPTION.error(option="PACKAGE", reason=reason, hint=hint)
    return top.resolve()


def _instance(context: CheckContext) -> Instance | None:
    deployment = context.deployment
    name = deployment.instance or ("CPU" if deployment.target == "databricks" else None)
    found = find_instance(name) if name else None
    if name and not found:
        guess = choices(name, INSTANCES).partition("Accepted:")[0]
        raise invalid_option("instance", name, f"{guess}Without it, memory is only reported.")
    return found


def _emulator(cpu: str | None) -> tuple[str, ...]:
    if cpu is None:
        return ()
    if not (qemu := shutil.which(_QEMU)) or platform.machine() != "x86_64":
        reason, hint = f"it needs {_QEMU}, on an x86-64 machine.", "apt-get install qemu-user"
        raise INVALID_OPTION.error(option="--cpu", reason=reason, hint=hint)
    command = (str(Path(qemu).resolve()), "-cpu", cpu)
    if subprocess.run([*command, "/bin/true"], capture_output=True).returncode:
        raise invalid_option("cpu", cpu, f"`{_QEMU} -cpu help` lists them, such as Haswell.")
    return command
