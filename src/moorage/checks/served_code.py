"""Which of the user's code runs in which environment."""

import ast
from collections.abc import Iterator
from pathlib import PurePosixPath

from moorage.checks.context import CheckContext, Import, Program
from moorage.checks.environment import Environment, environment_of


def running_programs(context: CheckContext) -> list[Program]:
    """On the endpoint. A training script may lie beside the handler, and never be imported."""
    if context.handler is None:
        return context.served_programs
    reached = [program for program in context.programs if program.role == "handler"]
    for program in reached:
        words = {w for each in program.imports for w in (*each.module.split("."), each.name)}
        for other in context.served_programs:
            path = PurePosixPath(other.where)
            name = path.parent.name if path.stem == "__init__" else path.stem
            if name in words and all(other is not each for each in reached):
                reached.append(other)
    return reached


def placed_programs(context: CheckContext) -> Iterator[tuple[Program, Environment]]:
    endpoint, local = environment_of(context), environment_of(context, local=True)
    yield from ((program, endpoint) for program in running_programs(context))
    yield from ((program, local) for program in context.programs if program.role == "script")


def endpoint_imports(context: CheckContext) -> Iterator[tuple[Program, Import]]:
    for program in running_programs(context):
        yield from ((program, each) for each in program.imports)
    if context.deployment.target == "databricks":
        for program in (program for program in context.programs if program.role == "script"):
            used = _modules_of_wrappers(program.tree)
            yield from ((program, each) for each in program.imports if each.module in used)


def _modules_of_wrappers(tree: ast.Module) -> set[str]:
    """Of a notebook, only the model's class goes to the endpoint, with the modules that it uses."""
    nodes = list(ast.walk(tree))
    wrappers = [
        node
        for node in nodes
        if isinstance(node, ast.ClassDef)
        and any(ast.unparse(base).endswith(("PythonModel", "ChatModel")) for base in node.bases)
    ]
    names = {n.id for wrapper in wrappers for n in ast.walk(wrapper) if isinstance(n, ast.Name)}
    return {
        getattr(node, "module", None) or alias.name
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
        if (alias.asname or alias.name.partition(".")[0]) in names
    }


def has_loader(context: CheckContext) -> bool:
    """Whether the user's own code, and not the server, loads the model."""
    if context.deployment.target != "sagemaker":
        return bool(context.programs)
    nodes = ast.walk(context.handler.tree) if context.handler else ()
    return any("model_fn" in (getattr(n, "name", None), getattr(n, "id", None)) for n in nodes)


def files_brought(context: CheckContext) -> list[str]:
    """The location of every file that was seen."""
    snapshots = [model.snapshot for model in context.models]
    snapshots += [context.mlflow.snapshot] if context.mlflow else []
    inside = [snapshot.where(name) for snapshot in snapshots for name in snapshot.files]
    return inside + [program.where for program in context.programs]
