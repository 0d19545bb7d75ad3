"""`moorage.invoke`, `status`, `logs` and `delete`, which act on an existing endpoint."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from moorage.api.check import given_deployment
from moorage.api.options import PathLike
from moorage.api.run import Answer, file_or_url
from moorage.catalog.problems.loading import invalid_option, invalid_value
from moorage.catalog.tasks import find_task
from moorage.core.wording import flag
from moorage.targets.base import get_target
from moorage.targets.deployment import DeploymentClient, Status
from moorage.targets.payloads import given_body, json_body, parsed, prompt_body, read_answer


def invoke(
    name: str,
    prompt: str = "",
    *,
    target: str,
    image: PathLike | bytes | None = None,
    payload: PathLike | Mapping[str, Any] | None = None,
    region: str | None = None,
    profile: str | None = None,
    on_text: Callable[[str], object] | None = None,
) -> Answer:
    """`on_text` gets the answer as it is written, where the endpoint streams."""
    client = connect(target, name, region, profile)
    if (payload is None) == (not prompt and image is None):
        reason, hint = "give a prompt or an image, or else a payload.", "Give one of them."
        raise invalid_option("PROMPT", reason, hint)
    body = given_body(given_deployment(payload=payload))
    if body is None:
        picture, task = None if image is None else file_or_url(image), client.status(name).task
        made = prompt_body(find_task(task) if task else None, prompt, picture)
        streams = {"stream": True} if "messages" in made and on_text else {}
        body = json_body(made | streams)
    asked = parsed(body.content)
    stream = isinstance(asked, dict) and asked.get("stream") is True
    chunks = client.invoke(name, body.content, body.content_type, stream)
    return Answer(*read_answer(chunks, on_text or len))


def status(
    name: str, *, target: str, region: str | None = None, profile: str | None = None
) -> Status:
    return connect(target, name, region, profile).status(name)


def logs(
    name: str,
    *,
    target: str,
    follow: bool = False,
    region: str | None = None,
    profile: str | None = None,
) -> Iterator[str]:
    """The endpoint's recent lines. With `follow` it never ends."""
    return connect(target, name, region, profile).logs(name, follow)


def delete(
    name: str, *, target: str, region: str | None = None, profile: str | None = None
) -> list[str]:
    """Remove what `deploy` created under this name, and say what that was."""
    return connect(target, name, region, profile).delete(name)


def connect(
    target: str, name: str, region: str | None, profile: str | None, **settings: Any
) -> DeploymentClient:
    """The target's client. It refuses an endpoint's name or an option that the target would."""
    declared = get_target(target)
    if not re.fullmatch(declared.endpoint_name_pattern, name, re.ASCII):
        raise invalid_value("--name", name, declared.endpoint_name_hint)
    client = declared.client(region, profile)
    for option, value in {"region": region, "profile": profile, **settings}.items():
        if value is not None and option not in declared.deploy_options:
            raise invalid_option(flag(option), f"{target} has no such setting.")
    return client
