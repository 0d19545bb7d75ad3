"""`moorage run`."""

import sys
from typing import Annotated, Any

import typer

import moorage
from moorage.cli.model_options import MODEL_HELP, keywords, with_model_options


@with_model_options
def run(
    ctx: typer.Context,
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    prompt: Annotated[str, typer.Argument(help="The question or the text.")] = "",
    image: Annotated[
        str | None, typer.Option(metavar="FILE|URL", help="A picture to ask about.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="The longest answer (512).")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.")] = None,
    **options: Any,
) -> None:
    """Print a model's answer to one prompt."""
    written = []

    def show(text: str) -> None:
        written.append(text)
        print(text, end="", flush=True)

    try:
        answer = moorage.run(**keywords(ctx), on_text=show)
    finally:
        if written:
            print(flush=True)
    if not written:
        print(answer.text)
    for notice in answer.notices:
        print(f"moorage: {notice}", file=sys.stderr)
    if answer.finish_reason == "length" and max_new_tokens is None:
        print(
            f"moorage: The answer ends at {answer.new_tokens} tokens; see --max-new-tokens.",
            file=sys.stderr,
        )
