"""`moorage invoke`, `status`, `logs` and `delete`."""

import json
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

import moorage
from moorage.cli import reports

if TYPE_CHECKING:
    from moorage.targets.deployment import Status

Name = Annotated[str, typer.Argument(help="The endpoint's name.")]
Target = Annotated[str, typer.Option(help=reports.TARGET_HELP)]
Region = Annotated[str | None, typer.Option(help="AWS's region, if not the profile's.")]
Profile = Annotated[str | None, typer.Option(help="A profile of AWS's or Databricks' config.")]


def invoke(
    name: Name,
    target: Target,
    prompt: Annotated[str, typer.Argument(help="The question or the text.")] = "",
    image: Annotated[str | None, typer.Option(metavar="FILE|URL", help="A picture.")] = None,
    payload: reports.Payload = None,
    region: Region = None,
    profile: Profile = None,
) -> None:
    """Print an endpoint's answer to one request."""
    written = []

    def show(text: str) -> None:
        written.append(text)
        print(text, end="", flush=True)

    asked = {"image": image, "payload": payload, "region": region, "profile": profile}
    answer = moorage.invoke(name, prompt, target=target, on_text=show, **asked)
    print("" if written else answer.text)


def status(
    name: Name,
    target: Target,
    region: Region = None,
    profile: Profile = None,
    as_json: reports.AsJson = False,
) -> None:
    """Show an endpoint's state, version and cost."""
    found = moorage.status(name, target=target, region=region, profile=profile)
    if as_json:
        typer.echo(json.dumps(asdict(found), indent=2))
    else:
        print_status(found)


def logs(
    name: Name,
    target: Target,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for more.")] = False,
    region: Region = None,
    profile: Profile = None,
) -> None:
    """Print an endpoint's recent log."""
    with suppress(KeyboardInterrupt):
        for line in moorage.logs(
            name, target=target, follow=follow, region=region, profile=profile
        ):
            typer.echo(line)


def delete(name: Name, target: Target, region: Region = None, profile: Profile = None) -> None:
    """Remove an endpoint, and all else that `deploy` created for it."""
    removed = moorage.delete(name, target=target, region=region, profile=profile)
    typer.echo("\n".join(f"Deleted {what}" for what in removed) or f"Nothing of {name} is left.")


def print_status(found: "Status") -> None:
    facts = {
        found.name: found.state,
        "Version": found.version,
        "Instance": found.instance and f"{found.count or 1} x {found.instance}",
        "Cost": f"about ${found.hourly_cost:.2f} an hour" if found.hourly_cost else "not known",
        "Last failure": found.reason,
    }
    typer.echo("\n".join(f"{label}: {value}" for label, value in facts.items() if value))
