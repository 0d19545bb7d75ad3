"""The task against the model, and against what the server can infer."""

import re
from collections.abc import Iterator
from dataclasses import replace

from moorage.artifact.model_files import ModelFiles
from moorage.catalog.problem import Problem
from moorage.catalog.servers import STOCK_TASKS, TASK_BY_ENDING
from moorage.catalog.tasks import TASKS, Task, find_task, infer_task
from moorage.checks.context import CheckContext
from moorage.checks.hosting import asked_task, hooks_of, place_of, server_of, task_of
from moorage.checks.rules import rule
from moorage.checks.rules.body_prompt import image_token
from moorage.core.findings import Finding, MoorageError
from moorage.core.wording import choices, shorten
from moorage.planning.gguf import gguf_task

_HEADS = ("text-classification", "token-classification", "question-answering")


STOCK_UNKNOWN_TASK = Problem(
    "unknown-task", "task", "HF_TASK is '{task}', which is no pipeline of transformers.", "{hint}"
)


@rule
def task_is_known(context: CheckContext) -> Iterator[Finding]:
    name, at = asked_task(context), place_of(context, "HF_TASK")
    if not name or not _server_loads(context):
        return
    if server_of(context) == "moorage":
        try:
            find_task(name)
        except MoorageError as error:
            yield replace(error.finding, location=at)
    elif name not in STOCK_TASKS and not re.fullmatch(r"translation_\w+_to_\w+", name):
        embeds = re.search("similarity|embedding", name)
        hint = "Use feature-extraction." if embeds else choices(name, STOCK_TASKS)
        yield STOCK_UNKNOWN_TASK.finding(at, task=shorten(name, 100), hint=hint)


STOCK_TASK_NOT_INFERRED = Problem(
    "task-not-inferred",
    "task",
    "HF_TASK is not set, and the toolkit cannot tell the task of a {architecture}.",
    "Set HF_TASK={task}.",
)
WRONG_TASK = Problem(
    "task-mismatch",
    "task",
    "{source} {task}, but {model} is a model for {actual}.{detail}",
    "{hint}",
)


@rule
def task_can_be_inferred(context: CheckContext) -> Iterator[Finding]:
    model = context.model.whole if context.model else None
    named = context.options.task or context.deployment.env.get("HF_TASK")
    if named or not (model and model.config and _server_loads(context)) or model.gguf:
        return
    at, architecture = model.snapshot.where(model.root + "config.json"), _architecture(model)
    if server_of(context) == "moorage":
        try:
            _ = model.task or infer_task(model.config)
        except MoorageError as error:
            yield replace(error.finding, location=at)
        return
    inferred = next((t for end, t in TASK_BY_ENDING.items() if architecture.endswith(end)), None)
    if inferred not in TASKS:
        yield STOCK_TASK_NOT_INFERRED.finding(
            at,
            architecture=architecture or "config with no architectures",
            task=model.task or "TASK",
        )
    elif model.task and not _suits(TASKS[inferred], TASKS[model.task], strictly=True):
        yield WRONG_TASK.finding(
            at,
            source="Without HF_TASK the toolkit infers",
            task=inferred,
            model=architecture,
            actual=model.task,
            detail="",
            hint=f"Set HF_TASK={model.task}.",
        )


@rule
def task_suits_model(context: CheckContext) -> Iterator[Finding]:
    task, model = task_of(context), context.model
    if not (task and model and asked_task(context) and _server_loads(context)):
        return
    if model.gguf and not context.is_stock:
        gguf_task(model.gguf, True, task.name)
    # An adapter or the model's own code may bring another head.
    plain = not (model.adapter_config or context.adapters or "auto_map" in model.config)
    actual = TASKS.get(model.task or "")
    if plain and actual and not model.gguf and not _suits(task, actual):
        finding = WRONG_TASK.finding(
            place_of(context, "HF_TASK"),
            source="The task is",
            task=task.name,
            model=_architecture(model),
            actual=actual.name,
            detail=" It will fail, or answer from weights that were never trained.",
            hint=f"Set HF_TASK={actual.name}, or use a model that was trained for {task.name}.",
        )
        certain = task.medium != actual.medium or not context.is_stock
        yield finding if certain and task.family != "seq2seq" else _warning(finding)


@rule
def chat_vision_task(context: CheckContext) -> Iterator[Finding]:
    captions = asked_task(context) == "image-to-text" and server_of(context) == "toolkit"
    if captions and _server_loads(context) and image_token(context):
        finding = WRONG_TASK.finding(
            place_of(context, "HF_TASK"),
            source="The task is",
            task="image-to-text",
            model="this",
            actual="image-text-to-text",
            detail=" The captioning pipeline applies no chat template, and without a prompt it "
            "fails with KeyError: 'input_ids'.",
            hint="Serve it with Moorage, or call the processor's apply_chat_template in a script.",
        )
        yield _warning(finding)


@rule
def mlflow_chat_task(context: CheckContext) -> Iterator[Finding]:
    calls = [call for program in context.programs for call in program.calls]
    sees = any(
        "image-text-to-text" in (*call.arguments[:1], call.keywords.get("task"))
        or "ForImageTextToText" in call.name
        for call in calls
    )
    for call in calls:
        logs = call.name in ("mlflow.transformers.log_model", "mlflow.transformers.save_model")
        if sees and logs and call.keywords.get("task") == "llm/v1/chat":
            yield WRONG_TASK.finding(
                call.location,
                source="MLflow serves only text-generation pipelines as",
                task="llm/v1/chat",
                model="this",
                actual="image-text-to-text",
                detail="",
                hint="Use `moorage pack MODEL --target databricks`, or write a PythonModel.",
            )


def _server_loads(context: CheckContext) -> bool:
    return server_of(context) in ("moorage", "toolkit") and "model_fn" not in hooks_of(context)


def _architecture(model: ModelFiles) -> str:
    names = model.config.get("architectures")
    return str(names[0]) if names and isinstance(names, list) else ""


def _warning(finding: Finding) -> Finding:
    return replace(finding, severity="warning")


def _suits(asked: Task, actual: Task, *, strictly: bool = False) -> bool:
    if (
        set(asked.auto_classes) & set(actual.auto_classes)
        or actual.name == "image-feature-extraction"
    ):
        return True
    if actual.family == "vision":
        return asked.family != "seq2seq" and asked.name not in _HEADS
    if strictly:
        return asked.medium == actual.medium
    if actual.family == "embedding":
        # A bare model may share its output layer with its embeddings, but has no trained head.
        heads = {each for name in _HEADS for each in TASKS[name].auto_classes}
        return not heads.intersection(asked.auto_classes)
    if asked.medium == "image" == actual.medium:
        return True
    return asked.family == "embedding" or (asked.name, actual.family) == ("fill-mask", "seq2seq")
