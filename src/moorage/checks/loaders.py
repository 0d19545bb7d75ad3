"""Who will load a model's files. That decides which of their oddities are faults."""

import ast
import re
from collections.abc import Iterator

from moorage.checks.context import Call, CheckContext, ModelFacts
from moorage.checks.environment import container_of

_CUT_SHORT = ("broken-archive", "lfs-pointer", "unsafe-archive")


def whole_snapshots(context: CheckContext) -> list[ModelFacts]:
    """Models, bases and adapters. Of an archive that breaks off, nothing can be called missing."""
    named = (*context.models, *(model.base for model in context.models), *context.adapters)
    return [
        model
        for model in named
        if model and not any(fault.code in _CUT_SHORT for fault in model.snapshot.faults)
    ]


def served_models(context: CheckContext) -> list[ModelFacts]:
    return [m for m in whole_snapshots(context) if any(m is each for each in context.models)]


def loaded_models(context: CheckContext) -> list[ModelFacts]:
    """Those whose own weights are loaded: for an adapter, its base."""
    wholes = [model.whole for model in served_models(context)]
    return [model for model in whole_snapshots(context) if any(model is each for each in wholes)]


def server_kind(context: CheckContext) -> str:
    """moorage, a kind of container, or script where the user's own code runs the model."""
    if context.deployment.target is None or context.mlflow:
        return "script"
    if not context.is_stock:
        return "moorage"
    container = container_of(context)
    return container.kind if container else "toolkit"


def model_fn(context: CheckContext) -> ast.FunctionDef | None:
    if not context.handler or server_kind(context) not in ("moorage", "toolkit"):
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
    if server_kind(context) == "script":
        loads = calls_named(context, "from_pretrained", "pipeline")
        return any(re.search(f"^transformers\\..*({loader})", call.name) for call in loads)
    # Then the archive need bring only code.
    from_hub = context.deployment.env.get("HF_MODEL_ID")
    return not from_hub or str(from_hub).startswith("/") or _is_source(context, from_hub)


def _is_source(context: CheckContext, name: object) -> bool:
    return any(model.snapshot.source == name for model in context.models)


def _is_given(call: ast.Call, names: set[str]) -> bool:
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    if {"subfolder", "gguf_file", "from_tf", "from_flax", "tokenizer", "config"} & keywords.keys():
        return False
    return any(isinstance(v, ast.Name) and v.id in names for v in (*call.args, *keywords.values()))


def calls_named(context: CheckContext, *names: str) -> Iterator[Call]:
    calls = (call for program in context.programs for call in program.calls)
    return (call for call in calls if call.last_name in names)


def trusts_code(context: CheckContext) -> bool:
    names = ("HF_TRUST_REMOTE_CODE", "HF_MODEL_TRUST_REMOTE_CODE", "TRUST_REMOTE_CODE")
    values = (str(context.deployment.env.get(name) or "0").lower() for name in names)
    refusals = ("0", "n", "no", "f", "false", "off")
    return context.options.trust_remote_code or any(value not in refusals for value in values)
