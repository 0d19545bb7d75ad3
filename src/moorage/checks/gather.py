"""From the paths that a user names to the `CheckContext` of the rules."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path, PurePosixPath

from moorage.artifact.locate import is_hub_id
from moorage.artifact.model_files import ModelFiles
from moorage.artifact.package import MANIFEST
from moorage.artifact.reader import ModelReader
from moorage.artifact.resolve import named_adapter
from moorage.artifact.script import DEFAULT_PROGRAM, module_name
from moorage.artifact.snapshot import Snapshot
from moorage.catalog.problem import Problem
from moorage.catalog.problems.files import FILE_UNREADABLE
from moorage.checks.context import CheckContext, Deployment
from moorage.checks.packages import open_package
from moorage.checks.programs import (
    deployment_of,
    read_mlflow,
    read_program,
    requirements_in,
    with_written,
)
from moorage.checks.requirements import read_requirements
from moorage.core.findings import MoorageError
from moorage.core.options import ModelOptions
from moorage.core.wording import cause
from moorage.planning.task import infer_task

_PROGRAMS = (".py", ".ipynb")
_REQUIREMENTS = (".txt", ".in")
_MOST_NAMED_MODELS = 3


def gather(
    paths: Sequence[str],
    given: Deployment,
    options: ModelOptions,
    reader: ModelReader | None = None,
) -> CheckContext:
    return _Gathering(given, options, reader or ModelReader()).of(paths)


MODEL_UNREACHABLE = Problem(
    "model-unreachable",
    "access",
    "The model {name} was not checked: {reason}",
    "Add a local copy to the paths. {hint}",
    "note",
    about="The model could not be read from here, so only the rules that do without it ran.",
    remedy="Name a local copy, or set HF_TOKEN or the AWS credentials that can read it.",
)


class _Gathering:
    def __init__(self, given: Deployment, options: ModelOptions, reader: ModelReader) -> None:
        self._reader = reader
        self._context = CheckContext(given, options)
        self._read: set[str] = set()

    def of(self, paths: Sequence[str]) -> CheckContext:
        context = self._context
        loose = [name for name in paths if _is_loose(name)]
        for name in loose:
            self._add_file(Path(name).expanduser())
        # Read early, since a script may say which program of the model runs.
        self._merge(deployment_of(context.programs))
        for name in (name for name in paths if name not in loose):
            self._add_source(name, must_exist=True)
        self._merge(deployment_of(context.programs))
        self._follow_script()
        for option in context.options.adapter:
            source = named_adapter(option, "", (), None)[1]
            context.adapters += filter(None, [self._model(source, must_exist=True)])
        self._add_bases()
        for program in context.programs:
            context.requirements += requirements_in(program)
        self._settle()
        return context

    def _add_file(self, path: Path) -> None:
        try:
            content = path.read_bytes()
        except OSError as error:
            raise FILE_UNREADABLE.error(path, cause=cause(error)) from error
        self._add_text(content, str(path))

    def _add_text(self, content: bytes, where: str, role: str | None = None) -> None:
        if (identity := os.path.abspath(where)) in self._read:  # noqa: PTH100 - Not always a file.
            return
        self._read.add(identity)
        try:
            if where.lower().endswith(_PROGRAMS):
                self._context.programs += with_written([read_program(content, where, role)])
            else:
                self._context.requirements.append(read_requirements(content, where))
        except MoorageError as error:
            self._context.findings.append(error.finding)

    def _add_source(self, name: str, *, must_exist: bool) -> None:
        context = self._context
        revision = context.options.revision or context.deployment.env.get("HF_MODEL_REVISION")
        snapshot = self._snapshot(name, must_exist, revision if isinstance(revision, str) else None)
        if snapshot is None:
            return
        if MANIFEST in snapshot.files:
            snapshot = open_package(snapshot, context)
        model = read_model(snapshot)
        if mlflow := read_mlflow(snapshot):
            context.mlflow = mlflow
            self._add_texts(snapshot, "", "helper")
            context.models += [model] if model.holds_model else []
        elif snapshot.kind == "folder" and not model.holds_model and _has_code(snapshot):
            self._add_texts(snapshot, "", None)
        else:
            context.models.append(model)
            code = model.root + "code/"
            # A script in the wrong place is still one that the user means to run.
            self._add_texts(snapshot, code if _has_code(snapshot, code) else "code/", "helper")

    def _add_texts(self, snapshot: Snapshot, folder: str, role: str | None) -> None:
        program = self._context.deployment.env.get("SAGEMAKER_PROGRAM") or DEFAULT_PROGRAM
        handler = f"code/{module_name(str(program)).replace('.', '/')}.py"
        for name, entry in snapshot.files.items():
            if name.startswith(folder) and entry.content is not None and _is_code(name):
                its_role = "handler" if f"/{name}".endswith(f"/{handler}") else role
                in_code = "code" in PurePosixPath(name).parts[:-1]
                its_role = its_role or ("helper" if in_code else None)
                self._add_text(entry.content, snapshot.where(name), its_role)

    def _follow_script(self) -> None:
        """Read what a script names, unless the user has named it too."""
        context, deployment = self._context, self._context.deployment
        homes = [Path(p.where).parent for p in context.programs if p.role == "script"]

        def near(name: str) -> str:
            return next((str(home / name) for home in homes if (home / name).exists()), name)

        source_dir, entry_point = (
            deployment.settings.get(k) for k in ("source_dir", "entry_point")
        )
        if isinstance(entry_point, str) and not context.handler:
            folder = source_dir if isinstance(source_dir, str) else ""
            if (script := Path(near(str(Path(folder, entry_point))))).is_file():
                self._add_text(script.read_bytes(), str(script), "handler")
                if folder and (listed := Path(near(folder), "requirements.txt")).is_file():
                    self._add_file(listed)
        named = [deployment.env.get("HF_MODEL_ID"), *deployment.model_names]
        names = dict.fromkeys(
            n for n in named if isinstance(n, str) and not n.startswith("/opt/ml")
        )
        if not context.models:
            for name in list(names)[:_MOST_NAMED_MODELS]:
                self._add_source(near(name), must_exist=False)

    def _add_bases(self) -> None:
        for model in self._context.models:
            if model.adapter_config is None:
                continue
            if base := self._context.options.base:
                model.base = self._model(base, must_exist=True)
            elif not model.has_own_base and model.named_base:
                model.base = self._model(model.named_base, must_exist=False)

    def _model(self, name: str, *, must_exist: bool) -> ModelFiles | None:
        snapshot = self._snapshot(name, must_exist, None)
        return read_model(snapshot) if snapshot else None

    def _snapshot(self, name: str, must_exist: bool, revision: str | None) -> Snapshot | None:
        try:
            return self._reader.snapshot(name, revision if is_hub_id(name) else None)
        except MoorageError as error:
            found = error.finding
            if found.code == "path-not-found" and must_exist:
                raise
            if found.code == "path-not-found" or found.category in ("access", "dependencies"):
                found = MODEL_UNREACHABLE.finding(name=name, reason=found.message, hint=found.fix)
            self._context.findings.append(found)
        return None

    def _merge(self, written: Deployment) -> None:
        """What is known already wins, and then has no place in the script."""
        known = self._context.deployment
        settled = {name for name in ("instance", "container") if getattr(known, name)} | {
            *known.env
        }
        written.locations = {k: v for k, v in written.locations.items() if k not in settled}
        for name in (field.name for field in fields(known)):
            ours, theirs = getattr(known, name), getattr(written, name)
            setattr(known, name, theirs | ours if isinstance(ours, dict) else ours or theirs)

    def _settle(self) -> None:
        context, deployment = self._context, self._context.deployment
        if deployment.target is None:
            workload = (deployment.instance or "").upper().startswith(("CPU", "GPU", "MULTIGPU"))
            # A script that only runs a model here says nothing about any platform.
            local = context.programs and all(p.role == "script" for p in context.programs)
            if context.mlflow or workload:
                deployment.target = "databricks"
            elif not local or deployment.instance or deployment.container:
                deployment.target = "sagemaker"
        deployment.runtime = deployment.runtime or ("stock" if deployment.container else "moorage")


def read_model(snapshot: Snapshot) -> ModelFiles:
    model = ModelFiles(snapshot)
    if model.gguf:
        model.task = "feature-extraction" if model.gguf.is_embedding_model else "text-generation"
    elif model.config:
        with suppress(MoorageError, TypeError):
            model.task = infer_task(model.config, model.file("modules.json") is not None)
    return model


def _is_loose(name: str) -> bool:
    path = Path(name).expanduser()
    return path.suffix.lower() in (*_PROGRAMS, *_REQUIREMENTS) and path.is_file()


def _is_code(name: str) -> bool:
    path = PurePosixPath(name)
    hidden = any(part.startswith(".") for part in path.parts)
    return not hidden and (path.suffix in _PROGRAMS or path.name == "requirements.txt")


def _has_code(snapshot: Snapshot, folder: str = "") -> bool:
    return any(name.startswith(folder) and _is_code(name) for name in snapshot.files)
