"""Choose a platform, and check the options that only one of them has."""

import re
from typing import Any, get_args

from moorage.api.options import flag, invalid_option
from moorage.catalog.problems.loading import INVALID_OPTION
from moorage.checks.context import Target
from moorage.core.wording import choices
from moorage.targets.deploying.platform import Platform

_NAMES = {
    "sagemaker": (
        r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?",
        "letters, digits and inner hyphens",
    ),
    "databricks": (r"[a-zA-Z0-9][\w-]{0,62}", "letters, digits, hyphens and underscores"),
}
_DATABRICKS_ONLY = ("uc_model", "workload_size", "scale_to_zero")


def platform_for(target: str, name: str, region: str | None, profile: str | None) -> Platform:
    """It reaches for credentials only at its first call."""
    if target not in get_args(Target):
        raise invalid_option("target", target, choices(str(target), get_args(Target)))
    pattern, allowed = _NAMES[target]
    if not re.fullmatch(pattern, name, re.ASCII):
        raise invalid_option("name", name, f"Use at most 63 {allowed}.")
    if target == "sagemaker":
        from moorage.targets.sagemaker.platform import SageMaker

        return SageMaker(region, profile)
    own_settings(target, {"region": region})
    from moorage.targets.databricks.platform import Databricks

    return Databricks(profile)


def own_settings(target: str, options: dict[str, Any]) -> dict[str, Any]:
    """Those that were given. One of the other platform's is refused."""
    given = {
        name: value
        for name, value in options.items()
        if value not in (None, (), []) and value is not False
    }
    for name in given:
        if (name in _DATABRICKS_ONLY) != (target == "databricks"):
            reason = f"{target} has no such setting."
            raise INVALID_OPTION.error(option=flag(name), reason=reason, hint="Leave it out.")
    return given
