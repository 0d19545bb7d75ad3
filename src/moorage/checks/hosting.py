"""What the rules ask about a deployment: its server, instance, variables, loader and bodies."""

import ast
import re
from collections.abc import Iterable, Iterator
from typing import Any

from moorage.artifact.model_files import ModelFiles
from moorage.catalog.instances import Instance, find_instance, serverless
from moorage.catalog.platforms import DATABRICKS
from moorage.catalog.servers import BOOLEANS, HOOKS
from moorage.catalog.tasks import Task, get_task
from moorage.checks.context import Call, CheckContext, Payload, Program
from moorage.checks.environment import container_of
from moorage.checks.programs.values import named

QUESTION_KEYS = ("prompt", "text", "question")
_READING_HOOKS = {"input_fn", "predict_fn", "transform_fn"}
_UNREADABLE = ("broken-archive", "lfs-pointer", "unsafe-archive")


def server_of(context: CheckContext) -> str | None:
    """A key of `SERVER_NAMES`. None for a local script, and for an image that is not known."""
    deployment = context.deployment
    if deployment.target == DATABRICKS.name:
        return "mlflow" if _is_own_pyfunc(context) else "moorage"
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


def location_of(context: CheckContext, *names: str) -> str | None:
    """Where the user's script sets the first of these."""
    locations = context.deployment.locations
    return next((locations[name] for name in names if name in locations), None)


def env_text(context: CheckContext, *names: str) -> str | None:
    """The first of these variables that has a known value. An empty one is unset."""
    values = (context.deployment.env.get(name) for name in names)
    texts = (str(value).strip() for value in values if isinstance(value, str | int | float))
    return next(filter(None, texts), None)


def env_count(context: CheckContext, *names: str) -> int | None:
    text = env_text(context, *names) or ""
    return int(text) if text.isdecimal() and len(text) < 16 else None


def env_flag(context: CheckContext, name: str) -> bool:
    return BOOLEANS.get((env_text(context, name) or "").lower(), False)


def hooks_of(context: CheckContext) -> set[str]:
    """The hooks that will run. If there may be a script that was not read, that is all of them."""
    server = server_of(context)
    if server not in ("toolkit", "moorage"):
        return set()
    if context.handler:
        return {
            name for node in ast.walk(context.handler.tree) if (name := _bound_name(node)) in HOOKS
        }
    unseen = not context.models and not env_text(context, "HF_MODEL_ID")
    unseen &= any(name.startswith("s3:") for name in context.deployment.model_names)
    return set(HOOKS) if unseen or context.deployment.settings.get("entry_point") else set()


def asked_task(context: CheckContext) -> str | None:
    return context.options.task or env_text(context, "HF_TASK")


def architecture_of(model: ModelFiles) -> str:
    names = model.config.get("architectures")
    return str(names[0]) if names and isinstance(names, list) else ""


def is_causal_lm(model: ModelFiles) -> bool:
    return bool((task := get_task(model.task)) and task.family == "decoder")


def task_of(context: CheckContext) -> Task | None:
    name = asked_task(context) or (context.model.full_model.task if context.model else None)
    return get_task(name and name.strip())


def model_names(context: CheckContext) -> list[str]:
    """What the user's files call the model, which is all that is known if it cannot be read."""
    names = [env_text(context, "HF_MODEL_ID") or "", *context.deployment.model_names]
    names += (text for text in written_strings(context.programs) if text.endswith(".gguf"))
    if not context.models and not context.programs:
        names.append(context.options.model)
    return list(filter(None, names))


def written_strings(programs: Iterable[Program]) -> Iterator[str]:
    for node in (node for program in programs for node in ast.walk(program.tree)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def mlflow_flavors(context: CheckContext) -> dict[str, Any]:
    return named(context.mlflow.description.get("flavors") if context.mlflow else None)


def _is_own_pyfunc(context: CheckContext) -> bool:
    if context.mlflow:
        loader = named(mlflow_flavors(context).get("python_function")).get("loader_module")
        return not str(loader).startswith("moorage")
    modules = (each.module for program in context.programs for each in program.imports)
    return context.is_stock or any(module.startswith("mlflow") for module in modules)


def _bound_name(node: ast.AST) -> str:
    if isinstance(node, ast.alias):
        return node.asname or node.name
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return node.id
    return node.name if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else ""


def intact_models(context: CheckContext) -> list[ModelFiles]:
    """Models, bases and adapters, but for broken archives, where any file may seem missing."""
    models = (*context.models, *(model.base for model in context.models), *context.adapters)
    return [
        model
        for model in models
        if model and not any(fault.code in _UNREADABLE for fault in model.snapshot.faults)
    ]


def served_models(context: CheckContext) -> list[ModelFiles]:
    return [model for model in intact_models(context) if model in context.models]


def loaded_models(context: CheckContext) -> list[ModelFiles]:
    """The models whose own weights are loaded. For an adapter, that is its base."""
    wholes = [model.full_model for model in served_models(context)]
    return [model for model in intact_models(context) if model in wholes]


def loader_of(context: CheckContext) -> str:
    """What reads the model's files: "moorage", a kind of container, or the user's own "script"."""
    if context.deployment.target is None or context.mlflow:
        return "script"
    if not context.is_stock:
        return "moorage"
    container = container_of(context)
    return container.kind if container else "toolkit"


def model_fn(context: CheckContext) -> ast.FunctionDef | None:
    if not context.handler or loader_of(context) not in ("moorage", "toolkit"):
        return None
    functions = (node for node in context.handler.tree.body if isinstance(node, ast.FunctionDef))
    return next((function for function in functions if function.name == "model_fn"), None)


def loads_as_saved(context: CheckContext, loader: str = "Model|Config|pipeline") -> bool:
    """Whether the model's folder goes to transformers as it is. A `model_fn` may do anything.

    `loader` matches the names of the classes and functions that read the files in question.
    """
    if context.mlflow:
        return False
    if function := model_fn(context):
        folder = {argument.arg for argument in function.args.args[:1]}
        return any(
            re.fullmatch(r".*from_pretrained|(.*\.)?pipeline", name := ast.unparse(call.func))
            and re.search(loader, name)
            and _is_given(call, folder)
            for call in ast.walk(function)
            if isinstance(call, ast.Call)
        )
    if loader_of(context) == "script":
        loads = calls_named(context, "from_pretrained", "pipeline")
        return any(re.search(f"^transformers\\..*({loader})", call.name) for call in loads)
    # If the model comes from the Hub, the archive needs only code.
    from_hub = context.deployment.env.get("HF_MODEL_ID")
    sources = [model.snapshot.source for model in context.models]
    return not from_hub or str(from_hub).startswith("/") or from_hub in sources


def _is_given(call: ast.Call, names: set[str]) -> bool:
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    if {"subfolder", "gguf_file", "from_tf", "from_flax", "tokenizer", "config"} & keywords.keys():
        return False
    return any(isinstance(v, ast.Name) and v.id in names for v in (*call.args, *keywords.values()))


def all_calls(context: CheckContext) -> list[Call]:
    return [call for program in context.programs for call in program.calls]


def calls_named(context: CheckContext, *names: str) -> Iterator[Call]:
    return (call for call in all_calls(context) if call.last_name in names)


def trusts_code(context: CheckContext) -> bool:
    names = ("HF_TRUST_REMOTE_CODE", "HF_MODEL_TRUST_REMOTE_CODE", "TRUST_REMOTE_CODE")
    values = (str(context.deployment.env.get(name) or "0").lower() for name in names)
    return context.options.trust_remote_code or any(BOOLEANS.get(value, True) for value in values)


def json_payloads(context: CheckContext) -> list[Payload]:
    """The JSON bodies that the server reads itself, because no hook of the user's does."""
    if hooks_of(context) & _READING_HOOKS:
        return []
    return [
        payload
        for payload in context.deployment.payloads
        if not isinstance(payload.body, bytes) and "json" in (payload.content_type or "json")
    ]


def json_objects(context: CheckContext) -> Iterator[tuple[dict[str, Any], str]]:
    """Each such body that is an object, with its location."""
    for payload in json_payloads(context):
        if isinstance(payload.body, dict):
            yield payload.body, payload.location


def parameters_of(body: dict[str, Any]) -> dict[str, Any]:
    given = body.get("parameters")
    given = given if isinstance(given, dict) else {}
    return {name: value for name, value in given.items() if value is not None and name != "**"}
