"""Check what `batch` is to ask of each row, before any model loads."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from moorage.api.options import PathLike, checked, flag
from moorage.catalog.problems.files import PATH_NOT_FOUND
from moorage.catalog.problems.loading import INVALID_OPTION
from moorage.catalog.tasks import Task
from moorage.core.findings import MoorageError
from moorage.tables.inference import text_parameters
from moorage.tables.job import BatchJob
from moorage.tasks.parameters import EmbeddingParameters, pipeline_options
from moorage.tasks.validation import parse

_FLAGS = {"seed": "--seed", "truncate": "--truncate", "truncation": "--truncate"}
# Each row has one answer, which is all that its columns hold.
_NOT_FOR_ROWS = (
    *_FLAGS,
    *("num_return_sequences", "return_full_text", "details"),
    *("top_n_tokens", "decoder_input_details", "continue_final_message"),
    "clean_up_tokenization_spaces",
)


class JobKeywords(TypedDict, total=False):
    """What is asked of each row. Each is the command-line option of the same name."""

    system: str | None
    image_column: str | None
    schema: Mapping[str, Any] | PathLike | None
    max_new_tokens: int | None
    temperature: float | None
    seed: int
    truncate: bool
    parameters: Mapping[str, Any] | None


def option_error(option: str, reason: str, hint: str) -> MoorageError:
    return INVALID_OPTION.error(option=option, reason=reason, hint=hint)


def make_job(prompt: str, keywords: Mapping[str, Any], folder: Path) -> BatchJob:
    """Takes the `JobKeywords` of `keywords`."""
    given = keywords.get
    job = BatchJob(
        checked("prompt", prompt, str),
        checked("system", given("system"), str | None),
        checked("image_column", given("image_column"), str | None),
        _schema(given("schema")),
        checked("max_new_tokens", given("max_new_tokens"), int | None, ge=1, lt=2**31),
        checked("temperature", given("temperature"), float | None, ge=0, le=100),
        checked("seed", given("seed") or 0, int),
        checked("truncate", given("truncate") or False, bool),
        checked("parameter", given("parameters") or {}, dict[str, Any]),
        folder.absolute(),
    )
    if any("\ud800" <= character <= "\udfff" for character in f"{job.system}{job.prompt}"):
        raise option_error("--prompt", "it is not valid UTF-8.", "Set the terminal to UTF-8.")
    if not job.names:
        hint = "Put a column's name in braces: --prompt 'Summarise: {text}'."
        raise option_error(
            "--prompt", "it names no column, so every row would be asked the same.", hint
        )
    return job


def _schema(given: Any) -> dict[str, Any] | None:
    if given is None:
        return None
    if not isinstance(given, Mapping):
        text: str | bytes = os.fspath(given)
        if not str(text).lstrip().startswith("{"):
            if not os.path.isfile(text):  # noqa: PTH113
                hint = "Name a JSON file, or give the schema itself."
                raise PATH_NOT_FOUND.error(what=f"The schema '{given}'", hint=hint)
            text = Path(given).read_bytes()
        try:
            given = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise option_error("--schema", f"it is not JSON ({error}).", "Correct it.") from None
    if not isinstance(given, Mapping) or not isinstance(given.get("properties"), Mapping):
        example = '{"type": "object", "properties": {"topic": {"type": "string"}}}'
        reason = "it has no properties, which would be the columns."
        raise option_error("--schema", reason, f"Give a JSON schema such as {example}.")
    checked("schema", given.get("required", []), list[str])
    # Left to itself, a model may answer {} or invent keys, and every column would be empty.
    usual = {"type": "object", "required": list(given["properties"]), "additionalProperties": False}
    return usual | dict(given)


def validate_job(job: BatchJob, task: Task) -> None:
    def refuse(option: str, reason: str, hint: str = "Leave it out.") -> MoorageError:
        return option_error(option, f"a {task.name} model {reason}.", hint)

    if job.image_column and task.medium != "image":
        raise refuse("--image-column", "cannot look at images", "Use a vision model.")
    if job.schema and task.family == "seq2seq":
        raise refuse("--schema", "cannot follow a schema", "Use a chat model.")
    if task.generates:
        for name in job.parameters.keys() & _NOT_FOR_ROWS:
            hint = f"Use {_FLAGS[name]}." if name in _FLAGS else "Leave it out."
            raise option_error(f"--parameter {name}", "it is not for rows.", hint)
        text_parameters(job, dict.fromkeys(job.names, "text"))
        return
    for name in ("system", "schema", "max_new_tokens", "temperature"):
        if getattr(job, name) is not None:
            raise refuse(flag(name), "writes no text")
    if task.medium == "image" and not job.image_column:
        raise refuse("--image-column", "needs an image", "Name the column of paths or URLs.")
    if task.medium == "image" and job.prompt and not task.asks_about_image:
        raise refuse("--prompt", "only looks at the image")
    if task.medium != "image" and not job.prompt:
        raise refuse("--prompt", "needs an input", "Add --prompt '{column}'.")
    parameters = dict(job.parameters)
    if not all(parameters.pop(key, None) for key in task.context_keys):
        hint = "Give the question as --prompt, and add --parameter 'context={column}'."
        raise refuse("--parameter", "needs a context", hint)
    if task.family == "embedding":
        parse(EmbeddingParameters, parameters, "parameter")
    else:
        pipeline_options(task, parameters)
