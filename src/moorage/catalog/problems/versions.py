"""Versions, requirements and imports that do not go together."""

from moorage.catalog.problem import Problem

RELATIVE_IMPORT = Problem(
    "script-import",
    "dependencies",
    "The script imports from '{module}', but it is loaded as a module of no package.",
    "Leave out the dots: the script's own folder is importable.",
)
