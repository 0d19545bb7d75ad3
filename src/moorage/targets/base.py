"""The interface that a target implements, and the targets that are installed.

Every command that takes `--target` imports all the declarations. So a declaration imports
what is slow to load, such as a cloud SDK, only inside its methods.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from moorage.catalog.plugins import discover
from moorage.catalog.problems.loading import invalid_option, invalid_value
from moorage.core.findings import MoorageError
from moorage.core.options import ModelOptions
from moorage.core.wording import choices
from moorage.engines.spec import EngineSpec
from moorage.targets.packing.contents import PackageContents

if TYPE_CHECKING:
    from moorage.targets.deployment import DeploymentClient
    from moorage.targets.rehearsal.launch import LaunchSpec, RehearsalConfig


class Target(ABC):
    """Only `name` and `package` are required. `launch` adds rehearsing, and `client` deploying."""

    # The value of --target.
    name: str
    # The variables that an endpoint needs in order to start a package.
    environment: Mapping[str, str] = {}

    # What a rehearsal is judged against. The timeouts are in seconds.
    startup_timeout: int | None = None
    request_timeout: int | None = None
    default_instance: str | None = None

    # The keywords of `moorage.deploy` that it takes besides the common ones. Others are refused.
    deploy_options: Collection[str] = ()
    endpoint_name_pattern = r"[a-zA-Z0-9][\w-]{0,62}"
    endpoint_name_hint = "Use at most 63 letters, digits, hyphens and underscores."

    def validate_package(self, options: ModelOptions, output: Path) -> None:  # noqa: B027
        """Refuse what it cannot pack, before the model is read."""

    @abstractmethod
    def package(
        self, model: PackageContents, scratch: Path, *, bundle_wheels: bool
    ) -> PackageContents:
        """Add what the platform needs to the model's files. `scratch` is a temporary folder."""

    def launch(self, config: "RehearsalConfig") -> "LaunchSpec":
        """Say how to start a package on this machine as the platform would."""
        raise self._unsupported("rehearse a package", "Check it with `moorage check`.")

    def client(self, region: str | None, profile: str | None) -> "DeploymentClient":
        """The client must not need credentials until its first call to the platform."""
        hint = "Make a package with `moorage pack`, and deploy it with the platform's own tools."
        raise self._unsupported("deploy or manage endpoints", hint)

    def _unsupported(self, action: str, hint: str) -> MoorageError:
        return invalid_option("--target", f"the {self.name} target cannot {action}.", hint)


@cache
def all_targets() -> dict[str, Target]:
    return discover("moorage.targets", "target:TARGET", Target)  # type: ignore[type-abstract]


def get_target(name: str) -> Target:
    if name not in all_targets():
        raise invalid_value("--target", name, choices(str(name), all_targets()))
    return all_targets()[name]


def asks_for(engine: EngineSpec, options: ModelOptions) -> bool:
    """Whether --engine names it, or one of its own options is given."""
    return options.engine == engine.name or bool(engine.selected_reason(options))
