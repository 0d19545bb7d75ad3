"""Versions, requirements and imports that do not go together."""

from moorage.catalog.problem import Problem

LIBRARY_TOO_OLD = Problem(
    "library-too-old",
    "dependencies",
    "{what} needs {package} {needed} or later, and {origin} {version}.",
    "{hint}",
    about="The model or the code uses something that the installed library does not have yet.",
    remedy="Raise the version in requirements.txt, or use a newer container.",
)
LIBRARY_TOO_NEW = Problem(
    "library-too-new",
    "dependencies",
    "{what} needs {package} below {removed}, and {origin} {version}.",
    "{hint}",
    about="The code uses something that the installed library has removed.",
    remedy="Change the code to the replacement, or pin a version that still has it.",
)
ARCHITECTURE_TOO_NEW = Problem(
    "unknown-architecture",
    "dependencies",
    "{what} needs {package} {needed} or later, and {origin} {version}.",
    "{hint}",
)
ARCHITECTURE_NEVER_RELEASED = Problem(
    "unknown-architecture",
    "dependencies",
    "No release of transformers up to {newest} has the model type '{model_type}', and the model "
    "brings no code of its own.",
    "Correct model_type in config.json, or add the package that defines it. {hint}",
    "warning",
)
TASK_NOT_IN_VERSION = Problem(
    "task-not-in-version",
    "task",
    "{what} is in transformers {span}, and {origin} {version}.",
    "{hint}",
    about="This version of transformers has no pipeline for the task. Version 5 removed "
    "summarization, translation, question answering and others.",
    remedy="Use a version that has it, or serve the model with Moorage, which has them all.",
)
LIBRARY_ABSENT = Problem(
    "missing-library",
    "dependencies",
    "{what} needs {package}, which neither {base} nor the requirements supply.",
    "Add {line} to {file}.",
)
UNKNOWN_NAME = Problem(
    "unknown-import",
    "dependencies",
    "No release of transformers up to {newest} has the name {name}.",
    "{hint}",
    "warning",
    about="The code imports a name that transformers does not have.",
    remedy="Correct the spelling, or import it from the package that defines it.",
)
PYTHON_TOO_OLD = Problem(
    "python-too-old",
    "dependencies",
    "{what} needs Python {needed} or later, and {base} has {version}.",
    "{hint}",
    about="The code or a requirement needs a newer Python than the container has.",
    remedy="Use a newer container, or code and versions that suit its Python.",
)
DOWNGRADE = Problem(
    "library-downgraded",
    "dependencies",
    "{line} replaces {package} {before} of {base} with an older one.",
    "Remove the line, unless the model needs that version.",
    "warning",
    about="A requirement replaces the container's library with an older one, so the endpoint "
    "does not run the version that the container's name says.",
)
CONFLICTING_REQUIREMENTS = Problem(
    "conflicting-requirements",
    "dependencies",
    "{one} does not go with {other}: {reason}.",
    "{hint}",
    about="Two packages, or two lines for one package, ask for versions that exclude each other.",
    remedy="Change one of the pins, or remove it and let pip choose.",
)
INVALID_REQUIREMENT = Problem(
    "invalid-requirement",
    "dependencies",
    "pip cannot install '{line}': {reason}.",
    "{hint}",
    about="A line of the requirements cannot be installed, so the endpoint never starts.",
    remedy="Write one published package a line, as name==version.",
)
LOCAL_REQUIREMENT = Problem(
    "local-requirement",
    "dependencies",
    "'{line}' names a path on the machine that wrote it, which the endpoint does not have.",
    "Write name==version (`pip list --format=freeze` does), or ship the wheel beside the file.",
    about="A requirement names a local path, as `pip freeze` writes in a conda environment.",
)
PASSWORD_IN_REQUIREMENTS = Problem(
    "password-in-requirements",
    "dependencies",
    "A URL holds a password or token, which whoever may read the model's files could read too.",
    "Write ${{NAME}} in its place, and set NAME where it is installed: pip fills it in.",
    "warning",
    about="A requirements file with a password in a URL travels with the model.",
    remedy="Write `${NAME}` in its place, and set that variable where it is installed.",
)
UNKNOWN_CONTAINER = Problem(
    "unknown-container",
    "dependencies",
    "AWS has no inference image with {what}.",
    "{hint}",
    about="AWS builds images only for certain versions of transformers, torch and Python together.",
    remedy="Choose a listed combination; requirements.txt can then change transformers.",
)
NATIVE_BUILD = Problem(
    "native-build",
    "hardware",
    "pip compiles {package} for the CPU that builds the image. On a serving machine without the "
    "same instructions, every worker dies of SIGILL (code 132).",
    "Ship a wheel built with CMAKE_ARGS=-DGGML_NATIVE=OFF, or run `moorage pack MODEL --target "
    "databricks`, which compiles nothing.",
    "warning",
    about="A package is compiled for the CPU that builds the image, and dies of SIGILL (code 132) "
    "on a serving machine without the same instructions.",
)
UNPINNED = Problem(
    "unpinned-requirement",
    "dependencies",
    "No version is fixed for {names}, so each build of the endpoint may get another.",
    "Write name==version, with the versions that `pip list` shows where the model works.",
    "warning",
    about="A requirement has no version, so the endpoint may get one that was never tried.",
)
UNUSED = Problem(
    "unused-requirement",
    "dependencies",
    "The code never imports {names}. Each is installed all the same, and can fail the build.",
    "Remove what the model does not use.",
    "warning",
    about="A requirement that the model does not use slows the build, and can fail it.",
)
DESKTOP_REQUIREMENT = Problem(
    "desktop-requirement",
    "dependencies",
    "The endpoint has no screen, keyboard or clipboard for {names}.",
    "Remove them from the requirements, and any import of them from the model's code.",
    "warning",
    about="A requirement is made for a desktop, and may fail to build or import on a server.",
)
IMPORT_UNSUPPLIED = Problem(
    "script-import",
    "dependencies",
    "The code imports {module}, which neither {base} nor the requirements supply.",
    "{hint}",
)
RELATIVE_IMPORT = Problem(
    "script-import",
    "dependencies",
    "The script imports from '{module}', but it is loaded as a module of no package.",
    "Leave out the dots: the script's own folder is importable.",
)
NO_FRAMEWORK = Problem(
    "script-import",
    "dependencies",
    "The code uses transformers' {name}, but neither {base} nor the requirements supply torch.",
    "Add torch to {file}: transformers does not bring it.",
)
CONDA_BUILD_ABSENT = Problem(
    "invalid-requirement",
    "dependencies",
    "conda cannot install {pin}+{build}: its channels have no version with that suffix.",
    "Write {pin}.",
)
