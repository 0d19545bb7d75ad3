"""Find the engines or the targets: those that come with Moorage, and those of other packages."""

from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Protocol, TypeVar

from moorage.catalog.problems.loading import invalid_option
from moorage.core.findings import MoorageError
from moorage.core.wording import cause


class _Named(Protocol):
    @property
    def name(self) -> str: ...


Plugin = TypeVar("Plugin", bound=_Named)


def discover(group: str, declaration: str, kind: type[Plugin]) -> dict[str, Plugin]:
    """Load every instance of `kind` in an entry-point group, by name.

    `group` is also the package that holds the built-in ones, each in a folder with a
    `declaration` such as "spec:SPEC". They are found by their files, because a packed copy of
    Moorage has no entry points.
    """
    module, _, attribute = declaration.partition(":")
    files = sorted(Path(import_module(group).__path__[0]).glob(f"*/{module}.py"))
    modules = (import_module(f"{group}.{file.parent.name}.{module}") for file in files)
    found = {plugin.name: plugin for plugin in (getattr(each, attribute) for each in modules)}
    for entry in entry_points(group=group):
        if entry.name in (*found, "auto"):
            raise _unusable(entry, "that name is already taken.")
        try:
            plugin = entry.load()
        except Exception as error:
            raise _unusable(entry, f"it cannot be imported ({cause(error)}).") from error
        if not isinstance(plugin, kind) or getattr(plugin, "name", None) != entry.name:
            raise _unusable(entry, f"it is not an instance of {kind.__name__} with that name.")
        found[entry.name] = plugin
    return found


def _unusable(entry: EntryPoint, reason: str) -> MoorageError:
    hint = f"Repair or uninstall {entry.dist.name if entry.dist else 'its package'}."
    option = f"The plug-in '{entry.name} = {entry.value}' in {entry.group}"
    return invalid_option(option, reason, hint)
