"""Decide who answers a table's rows: an engine here, a running server, or Spark."""

import json
import logging
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from moorage.api.jobs import refusal
from moorage.api.options import ModelKeywords, PathLike, checked, command_with_base, flag
from moorage.api.options import model_options as settle_options
from moorage.api.run import warn_of_script
from moorage.catalog.tasks import Task, find_task
from moorage.engines.planner import make_plan
from moorage.planning.plan import GgufPlan, Plan
from moorage.tables import endpoint as remote
from moorage.tables.flow import answers
from moorage.tables.identity import model_settings
from moorage.tables.job import Job, Outcome, Question
from moorage.tables.runs import Answerer
from moorage.worker.launch import launcher
from moorage.worker.supervisor import Supervisor

_ENDPOINT_CONCURRENCY = 16

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Source:
    task: Task
    # What an earlier run's answers must share with this one's.
    settings: dict[str, Any]
    answerer: Answerer


def choose_source(
    model: PathLike,
    keywords: ModelKeywords,
    job: Job,
    endpoint: str | None,
    concurrency: int | None,
    spark: str | None,
    command: tuple[Sequence[str], Mapping[str, Any]],
) -> Source:
    """`command` is the user's, as words and flags, for a fix that repeats it."""
    concurrency = checked("concurrency", concurrency, int | None, ge=1, le=4096)
    if endpoint and spark:
        raise refusal("--spark", "it cannot go with --endpoint.", "Leave one of them out.")
    if endpoint:
        return _endpoint(endpoint, os.fspath(model), keywords, job, concurrency)
    options = settle_options(model, keywords)
    words, flags = command[0], dict(command[1])
    flags["parameter"] = tuple(f"{k}={json.dumps(v)}" for k, v in job.parameters.items())
    flags |= {"parameters": None, "schema": job.schema and json.dumps(job.schema)}
    plan = make_plan(options, command_with_base(words, options, flags))
    warn_of_script(plan, "batch")
    # A second batch waits behind the first, so that the engine never does.
    concurrency = concurrency or 2 * options.max_batch
    settings = model_settings(plan.model, plan.options)
    if spark:
        from moorage.tables.spark.files import spark_answerer

        return Source(plan.task, settings, spark_answerer(spark, options, job, concurrency))
    return Source(plan.task, settings, partial(_from_own_engine, plan, job, concurrency))


def _from_own_engine(
    plan: Plan | GgufPlan, job: Job, concurrency: int, questions: Iterator[Question], _: int
) -> Generator[tuple[Question, Outcome]]:
    engine = Supervisor()
    try:
        engine.start(launcher(plan))
        log.info("%s: %s", engine.info.name, engine.info.summary)
        yield from answers(engine, job, questions, concurrency)
    finally:
        engine.stop()


def _endpoint(
    url: str, model: str, keywords: Mapping[str, Any], job: Job, concurrency: int | None
) -> Source:
    for name, value in keywords.items():
        if value is not None and name != "task":
            raise refusal(flag(name), "the endpoint has loaded its model already.", "Leave it out.")
    usual = "image-text-to-text" if job.image_column else "text-generation"
    task = find_task(keywords.get("task") or usual)
    if task.family == "pipeline":
        reason = f"OpenAI's routes have no {task.name}."
        raise refusal("--endpoint", reason, "Leave it out, and name the model itself.")
    for name in job.parameters.keys() - remote.PARAMETERS:
        hint = f"It takes: {', '.join(remote.PARAMETERS)}."
        raise refusal(f"--parameter {name}", "an endpoint cannot be given it.", hint)
    engine = remote.Endpoint(url, model, task, os.environ.get("MOORAGE_API_KEY"))
    most = concurrency or _ENDPOINT_CONCURRENCY
    # Not its address: the same model may come back on another port.
    settings = {"model": f"served as {model}", "task": task.name}
    return Source(task, settings, lambda questions, _: answers(engine, job, questions, most))
