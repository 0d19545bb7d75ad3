"""Which server will run the model, on what, and with which settings."""

import ast
import re
from collections.abc import Iterable, Iterator

from moorage.catalog.hooks import HOOKS
from moorage.catalog.instances import Instance, find_instance, serverless
from moorage.catalog.tasks import Task, find_task
from moorage.checks.context import CheckContext, Program
from moorage.checks.environment import container_of
from moorage.core.findings import MoorageError


def server_of(context: CheckContext) -> str | None:
    """A key of `SERVER_NAMES`. None for a local script, and for an image that is not known."""
    deployment = context.deployment
    if deployment.target == "databricks":
        return "mlflow" if _is_handmade(context) else "moorage"
    if not context.is_stock:
        return "moorage" if deployment.target else None
    if container := container_of(context):
        return container.kind
    return "toolkit" if re.fullmatch(r"[\d.]*", deployment.container or "") else None


def instance_of(context: CheckContext) -> Instance | None:
    deployment = context.deployment
    if isinstance(megabytes := deployment.settings.get("memory_size_in_mb"), int):
        return serverless(megabytes)
    return find_instance(deployment.instance) if deployment.instance else None


def is_serverless(context: CheckContext) -> bool:
    return "memory_size_in_mb" in context.deployment.settings


def place_of(context: CheckContext, *names: str) -> str | None:
    """Where the user's script sets the first of these."""
    locations = context.deployment.locations
    return next((locations[name] for name in names if name in locations), None)


def text_of(context: CheckContext, *names: str) -> str | None:
    """The first of these variables that has a known value. An empty one is unset."""
    values = (context.deployment.env.get(name) for name in names)
    texts = (str(value).strip() for value in values if isinstance(value, str | int | float))
    return next(filter(None, texts), None)


def count_of(context: CheckContext, *names: str) -> int | None:
    text = text_of(context, *names) or ""
    return int(text) if text.isdecimal() and len(text) < 16 else None


def hooks_of(context: CheckContext) -> set[str]:
    """The hooks that will run. Where a script may exist unseen, any of them may."""
    server = server_of(context)
    if server not in ("toolkit", "moorage"):
        return set()
    if context.handler:
        return {name for node in ast.walk(context.handler.tree) if (name := _bound(node)) in HOOKS}
    unseen = not context.models and not text_of(context, "HF_MODEL_ID")
    unseen &= any(name.startswith("s3:") for name in context.deployment.model_names)
    return set(HOOKS) if unseen or context.deployment.settings.get("entry_point") else set()


def asked_task(context: CheckContext) -> str | None:
    return context.options.task or text_of(context, "HF_TASK")


def task_of(context: CheckContext) -> Task | None:
    name = asked_task(context) or (context.model.whole.task if context.model else None)
    try:
        return find_task(name) if name else None
    except MoorageError:
        return None


def model_names(context: CheckContext) -> list[str]:
    """What the user's files call the model, which is all that is known of one out of reach."""
    names = [text_of(context, "HF_MODEL_ID") or "", *context.deployment.model_names]
    names += (text for text in written_strings(context.programs) if text.endswith(".gguf"))
    if not context.models and not context.programs:
        names.append(context.options.model)
    return list(filter(None, names))


def written_strings(programs: Iterable[Program]) -> Iterator[str]:
    for node in (node for program in programs for node in ast.walk(program.tree)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def _is_handmade(context: CheckContext) -> bool:
    if context.mlflow:
        flavors = context.mlflow.description.get("flavors")
        pyfunc = flavors.get("python_function") if isinstance(flavors, dict) else None
        loader = pyfunc.get("loader_module") if isinstance(pyfunc, dict) else None
        return not str(loader).startswith("moorage")
    modules = (each.module for program in context.programs for each in program.imports)
    return context.is_stock or any(module.startswith("mlflow") for module in modules)


def _bound(node: ast.AST) -> str:
    if isinstance(node, ast.alias):
        return node.asname or node.name
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return node.id
    return node.name if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else ""
