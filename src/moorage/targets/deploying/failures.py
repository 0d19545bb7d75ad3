"""Name why a deployment failed, and undo it."""

import io
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from moorage.catalog.problems.deploying import LEFT_BEHIND
from moorage.catalog.variables import TRUTHS
from moorage.checks.logs.explain import explain_log
from moorage.core.findings import Finding, MoorageError

_SECRET_NAME = re.compile(
    r"TOKEN(?!S|IZER)|SECRET|(?<!BY)PASS|KEY(?!WORD)|CREDENTIAL|AUTH", re.IGNORECASE
)
_WITH_PASSWORD = re.compile(r"://[^/\s]*@")
_HIDDEN = "(hidden)"

log = logging.getLogger(__name__)


def explained(text: str, where: str, otherwise: Finding) -> Finding:
    """The cause that a log or a platform's message names, if it names one."""
    findings = explain_log(io.BytesIO(text.encode(errors="replace")), where)
    cause = next((finding for finding in findings if finding.severity == "error"), None)
    return replace(cause, location=where) if cause else otherwise


def is_secret(name: str, value: str) -> bool:
    """A reference to one of Databricks' secrets is none itself, nor is a yes or no."""
    secret = _SECRET_NAME.search(name) or _WITH_PASSWORD.search(value)
    return bool(secret) and not value.startswith("{{secrets/") and value.lower() not in TRUTHS


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    return {k: _HIDDEN if is_secret(k, value) else value for k, value in environment.items()}


def hidden(text: str, environment: Mapping[str, str]) -> str:
    for name, value in environment.items():
        if len(value) > 3 and is_secret(name, value):
            text = text.replace(value, _HIDDEN)
    return text


@contextmanager
def hiding_secrets(environment: Mapping[str, str]) -> Iterator[None]:
    """A platform repeats a value that it refuses."""
    try:
        yield
    except MoorageError as error:
        if (message := hidden(error.finding.message, environment)) == error.finding.message:
            raise
        raise MoorageError(replace(error.finding, message=message)) from None


@contextmanager
def undone_on_failure(undo: Callable[[], None], name: str, target: str) -> Iterator[None]:
    """Ctrl-C undoes nothing: the same command goes on from there."""
    try:
        yield
    except KeyboardInterrupt:
        log.warning(
            "Interrupted. The same command goes on from here. The endpoint may be billed until "
            "`moorage delete %s --target %s`.",
            *(name, target),
        )
        raise
    except Exception as error:
        try:
            undo()
        except MoorageError as second:
            log.error("%s", error)
            raise LEFT_BEHIND.error(
                cause=second.finding.message, name=name, target=target
            ) from error
        raise
