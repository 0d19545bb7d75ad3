"""What the rules are given: the user's models, programs, requirements and deployment."""

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from packaging.requirements import Requirement
from packaging.version import Version

from moorage.artifact.model_files import ModelFiles
from moorage.artifact.snapshot import Snapshot
from moorage.core.findings import Finding
from moorage.core.options import ModelOptions

Runtime = Literal["moorage", "stock"]
# Maps a fix that raises a version to the environment and package, and to the version it asks for.
Upgrades = dict[str, tuple[tuple[str, str], Version]]


@dataclass(frozen=True, slots=True)
class Symbol:
    """A value that is not a literal, by its dotted name with aliases resolved: `torch.float16`."""

    name: str


UNKNOWN = Symbol("?")


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    """Values are literals, containers of values, a `Symbol`, or the `Call` that made them."""

    # With aliases resolved, as `transformers.AutoModel.from_pretrained`. A method's is bare.
    name: str
    arguments: tuple[Any, ...]
    # These include the items of any `**mapping` whose content is known.
    keywords: dict[str, Any]
    location: str
    # Whether a `*` or `**` of unknown content may pass more arguments.
    open_ended: bool = False
    # The value that a method is called on.
    receiver: Any = None
    # The name of the function in which the call stands.
    function: str | None = None

    @property
    def last_name(self) -> str:
        return self.name.rpartition(".")[2]


@dataclass(frozen=True, slots=True)
class Import:
    # `from a.b import c` has the module `a.b` and the name `c`.
    module: str
    name: str | None
    location: str
    # Inside a `try` or an `if`, so the program may expect it to be absent.
    guarded: bool = False


@dataclass(frozen=True, slots=True)
class RequirementLine:
    text: str
    location: str
    # None for an option, a path or a line that pip would refuse.
    requirement: Requirement | None = None

    @property
    def shown(self) -> str:
        """The text without credentials, since a finding may end up in a CI log."""
        return re.sub(r"://[^\s/]+@", "://[redacted]@", self.text)


@dataclass(slots=True)
class Requirements:
    where: str
    lines: list[RequirementLine]
    # The endpoint installs a model's or `log_model`'s; `%pip` changes only the notebook.
    scope: Literal["endpoint", "notebook"] = "endpoint"


@dataclass(slots=True)
class Program:
    where: str
    # A handler has hooks, a helper lies beside one, and a script deploys or runs a model.
    role: Literal["handler", "helper", "script"]
    tree: ast.Module
    # Turns a line of `tree` into a location, which in a notebook names the cell.
    locate: Callable[[int], str]
    calls: list[Call] = field(default_factory=list)
    imports: list[Import] = field(default_factory=list)
    # The arguments of its `%pip install` lines, each with its location.
    installs: list[tuple[str, str]] = field(default_factory=list)
    # What each function returns.
    results: dict[str, Any] = field(default_factory=dict)
    # Whether code that was not read, such as that of `%run`, may define names.
    is_partial: bool = False
    # The cells that could not be parsed.
    faults: list[Finding] = field(default_factory=list)
    # What its `%%writefile` cells hold.
    written: list["Program"] = field(default_factory=list)
    written_requirements: list[Requirements] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Payload:
    # Parsed JSON, or else bytes. JSON from a script may hold `Symbol`s and `Call`s.
    body: Any
    location: str
    size: int | None = None
    content_type: str | None = None


@dataclass(slots=True)
class Deployment:
    """Where the model is to run. Options come first, then what the user's script says."""

    # None when nothing says: a script that only runs a model locally has no target.
    target: str | None = None
    runtime: Runtime | None = None
    # An instance type, or a Databricks workload type.
    instance: str | None = None
    # A transformers version as the SageMaker SDK takes it, or an image's URI or tag.
    container: str | None = None
    env: dict[str, Any] = field(default_factory=dict)
    payloads: list[Payload] = field(default_factory=list)
    # Hub ids, s3:// URIs and paths.
    model_names: list[str] = field(default_factory=list)
    # Other keywords, by the SDK's own names: pytorch_version, py_version, entry_point, source_dir,
    # model_server_workers, memory_size_in_mb, workload_size, volume_size, and so on.
    settings: dict[str, Any] = field(default_factory=dict)
    # Where each was written, by "instance", "container", or the name of a variable or setting.
    locations: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class MlflowModel:
    snapshot: Snapshot
    # The MLmodel file.
    description: dict[str, Any]


@dataclass(slots=True)
class CheckContext:
    deployment: Deployment
    # --dtype, --quantize, --task and the rest. `model` is empty when none was named.
    options: ModelOptions
    models: list[ModelFiles] = field(default_factory=list)
    # Those named with --adapter.
    adapters: list[ModelFiles] = field(default_factory=list)
    programs: list[Program] = field(default_factory=list)
    requirements: list[Requirements] = field(default_factory=list)
    mlflow: MlflowModel | None = None
    # What was found while reading, such as a model that could not be reached.
    findings: list[Finding] = field(default_factory=list)
    # Filled as the rules run.
    upgrades: Upgrades = field(default_factory=dict)

    @property
    def model(self) -> ModelFiles | None:
        return self.models[0] if self.models else None

    @property
    def is_stock(self) -> bool:
        return self.deployment.runtime == "stock"

    @property
    def handler(self) -> Program | None:
        return next((program for program in self.programs if program.role == "handler"), None)

    @property
    def served_programs(self) -> list[Program]:
        """The code that runs on the endpoint, and not on the user's own machine."""
        return [program for program in self.programs if program.role != "script"]
