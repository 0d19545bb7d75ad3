"""One rehearsal, from the launch to the findings."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from moorage.catalog.instances import Instance
from moorage.core.findings import Finding
from moorage.targets.databricks import rehearsal as databricks
from moorage.targets.rehearsal import answers, bodies
from moorage.targets.rehearsal.causes import UNSEEN, causes
from moorage.targets.rehearsal.sandbox import NOT_ISOLATED
from moorage.targets.rehearsal.stage import Body, Launch, Outcome, Scene, perform
from moorage.targets.sagemaker import rehearsal as sagemaker

_GRAVITY = ("error", "warning", "note")

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Course:
    server: str
    outcome: Outcome
    findings: list[Finding]
    differences: list[str]


def run_course(
    scene: Scene, given: Body | None, checked: Sequence[Finding], instance: Instance | None
) -> Course:
    """`checked` is what `check` finds in the same package."""
    target = scene.context.deployment.target or "sagemaker"
    launch = (databricks if target == "databricks" else sagemaker).launch_of(scene)
    body, guessed = (given, False) if given else _made_body(scene, launch, target)
    probes = bodies.adapter_bodies(scene) if launch.is_moorage else {}
    log.info("Starting %s", launch.server)
    outcome = perform(scene, launch, [body, *(_for(target, each) for each in probes.values())])

    if outcome.ending or any(reply.status != 200 for reply in outcome.replies):
        findings = causes(outcome, checked, guessed=guessed)
    else:
        task = bodies.task_of(scene)
        findings = [
            *answers.answer_faults(outcome.replies[0], body, task.name if task else ""),
            *answers.idle_adapters(list(probes), outcome.replies[1:]),
        ]
    findings += [finding for finding in checked if finding.code in UNSEEN]
    if not scene.emulator:
        findings += answers.too_slow(outcome, target)
    if instance and outcome.peak_memory:
        findings += answers.too_large(outcome.peak_memory, instance)
    findings = list(dict.fromkeys([*findings, *launch.notes]))
    findings.sort(key=lambda finding: _GRAVITY.index(finding.severity))
    return Course(launch.server, outcome, findings, _differences(scene, launch, target, instance))


def _made_body(scene: Scene, launch: Launch, target: str) -> tuple[Body, bool]:
    """And whether it is only a guess at what the package's own code takes."""
    task = bodies.task_of(scene)
    if target == "sagemaker":
        guessed = not launch.is_moorage and (scene.context.handler is not None or task is None)
        return bodies.as_body(bodies.toolkit_body(scene)), guessed
    if example := databricks.logged_example(scene):
        return example, False
    if task is None or task.generates:
        return bodies.as_body(bodies.chat_body(scene)), not launch.is_moorage
    return _for(target, bodies.toolkit_body(scene)), not launch.is_moorage


def _for(target: str, toolkit_body: dict[str, Any]) -> Body:
    """MLflow drops `parameters` from the top of a body, and keeps them in a row."""
    in_row = target == "databricks"
    return bodies.as_body({"dataframe_records": [toolkit_body]} if in_row else toolkit_body)


def _differences(scene: Scene, launch: Launch, target: str, instance: Instance | None) -> list[str]:
    found = [*launch.environment.differences, *launch.differences]
    if not scene.sandbox.tool:
        found.append(NOT_ISOLATED)
    if target == "sagemaker":
        found.append(
            "The system is this machine's, with only the main ones of the image's libraries."
        )
    machine = f"the {instance.name} instance" if instance else "the target"
    gpu = f" or its {instance.gpu.name}" if instance and instance.gpu else ""
    found.append(f"Times and memory are this machine's, not those of {machine}{gpu}.")
    if scene.emulator:
        found.append(f"The engine ran on an emulated {scene.emulator[-1]}: no time was judged.")
    return found
