"""Problems with making a package, and with opening one."""

from moorage.catalog.problem import Problem
from moorage.catalog.problems.files import DISK_FULL
from moorage.catalog.problems.handler import REQUIREMENTS_FAILED

NEWER_PACKAGE = Problem(
    "newer-package",
    "layout",
    "This package has format {found}, and this Moorage reads formats up to {known}.",
    "Upgrade Moorage, or pack the model again with this one.",
    about="The package was made by a later Moorage, in a format that this one does not know.",
)
DAMAGED_PACKAGE = Problem(
    "damaged-package",
    "layout",
    "The package is not as its manifest describes it: {detail}.",
    "Copy it again whole, or change the source and pack that again.",
    about="A file of the package is missing or has changed since it was packed.",
)
OUTPUT_TAKEN = Problem(
    "output-taken",
    "layout",
    "{output} {reason}.",
    "Name another output.",
    about="Writing the package there would destroy the model or something that is no package.",
)
OUTPUT_FULL = DISK_FULL.variant(
    message="The disk of {output} is full. Nothing was written, and any earlier package "
    "is as it was.",
    fix="Free some space, or name an output on another disk.",
)
SOURCE_CHANGED = Problem(
    "source-changed",
    "layout",
    "{name} changed while it was being packed.",
    "Wait until it is written whole, and pack again.",
    about="A file of the model was still being written while it was packed.",
)
LOCK_FAILED = REQUIREMENTS_FAILED.variant(
    message="The requirements could not be {action} for Python {python} on Linux: {cause}",
    fix="Correct code/requirements.txt, or check that the package index can be reached.",
)

SCRIPT_NOT_PORTABLE = Problem(
    "script-not-portable",
    "handler",
    "The model has a code/inference.py. Those hooks are SageMaker's: MLflow would not call them, "
    "and would answer differently.",
    "Pack a copy of the model without code/inference.py, or use --target sagemaker.",
)
FOLDER_NOT_PRIVATE = Problem(
    "folder-not-private",
    "access",
    "{folder} is for the engine's socket, but is not a folder that only this user can enter.",
    "Remove it, or set TMPDIR to another folder.",
    about="The folder for the socket of the engine that MLflow's workers share is open to others.",
)
