"""Environment variables and endpoint settings, against the server and the platform."""

import difflib
import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from moorage.artifact.locate import is_hub_id
from moorage.catalog import limits, servers
from moorage.catalog.problem import Problem
from moorage.catalog.problems.handler import SCRIPT_NOT_RUN
from moorage.catalog.variables import DTYPES, NO_EFFECT, QUANTIZE, TRUTHS
from moorage.checks.context import Call, CheckContext, Symbol
from moorage.checks.footprint import context_length
from moorage.checks.hosting import (
    count_of,
    instance_of,
    place_of,
    server_of,
    text_of,
    written_strings,
)
from moorage.checks.rules import rule
from moorage.core.findings import Finding
from moorage.core.wording import choices, shorten

_READ = {
    "toolkit": servers.COMMON_VARIABLES | servers.TOOLKIT_VARIABLES,
    "tgi": servers.COMMON_VARIABLES | servers.TGI_VARIABLES,
    "moorage": servers.COMMON_VARIABLES | servers.TOOLKIT_VARIABLES | servers.TGI_VARIABLES,
}
_INSTEAD = {
    "HF_MODEL_QUANTIZE": "Quantise in a model_fn, or use TGI or Moorage, which obey it.",
    "HF_MODEL_TRUST_REMOTE_CODE": "Set HF_TRUST_REMOTE_CODE.",
    "HF_TRUST_REMOTE_CODE": "Set HF_MODEL_TRUST_REMOTE_CODE.",
    "SM_NUM_GPUS": "Load with device_map='auto' in a model_fn, or use TGI or Moorage.",
}
# Names that are too short, or too unlike, for their spelling to give them away.
_MEANT = {"TASK": "HF_TASK", "HF_MODEL": "HF_MODEL_ID", "HF_MODEL_NAME": "HF_MODEL_ID"}
_PLACEHOLDER = re.compile(r"<.*>|replace|your|token.?here|x{5}|\.{3}|\*{3}", re.IGNORECASE)


INVALID_VARIABLE = Problem(
    "invalid-variable",
    "settings",
    "{name} cannot be '{value}'.",
    "{hint}",
    about="An environment variable has a value that cannot be used.",
    remedy="Set one that the message lists.",
)
MULTI_MODEL = Problem(
    "multi-model-unsupported",
    "settings",
    "SAGEMAKER_MULTI_MODEL is set, and Moorage does not serve multi-model endpoints.",
    "Give each model an endpoint or, for adapters of one base, use LORA_ADAPTERS.",
)


@rule
def values_are_valid(context: CheckContext) -> Iterator[Finding]:
    server = server_of(context) or ""
    # A method that exists nowhere is worth naming even where the variable is ignored.
    for name in sorted(_READ[server] | {"HF_MODEL_QUANTIZE"} if server in _READ else ()):
        value, valid = text_of(context, name), _valid_values(server, name)
        if not value:
            continue
        if valid and value.lower() not in valid:
            hint = choices(value.lower(), valid)
        elif name in servers.COUNT_VARIABLES and not value.isdecimal():
            hint = "Accepted: a whole number."
        else:
            continue
        at = place_of(context, name)
        finding = INVALID_VARIABLE.finding(at, name=name, value=shorten(value, 100), hint=hint)
        yield finding if name in _READ[server] else replace(finding, severity="warning")
    if server == "moorage" and TRUTHS.get(str(text_of(context, "SAGEMAKER_MULTI_MODEL")).lower()):
        yield MULTI_MODEL.finding(place_of(context, "SAGEMAKER_MULTI_MODEL"))


MISSPELT_VARIABLE = Problem(
    "misspelt-variable",
    "settings",
    "Nothing reads {name}, which looks like {meant}.",
    "Rename it to {meant}.",
    "warning",
    about="A variable's name is close to one that the container reads, and has no effect itself.",
    remedy="Correct the name.",
)
UNREAD_VARIABLE = Problem(
    "ignored-setting", "settings", "{name} has no effect: {reason}.", "{hint}", "warning"
)


@rule
def names_are_read(context: CheckContext) -> Iterator[Finding]:
    server = server_of(context) or ""
    if server not in _READ:
        return
    # The user's own code may read any variable.
    mentioned = set(written_strings(context.served_programs))
    for name, value in context.deployment.env.items():
        if value == "" or name in mentioned:
            continue
        at = place_of(context, name)
        if server == "moorage" and name in NO_EFFECT:
            reason = NO_EFFECT[name]
            yield UNREAD_VARIABLE.finding(at, name=name, reason=reason, hint="Remove it.")
        elif name in _READ["moorage"] - _READ[server]:
            reason = f"{servers.SERVER_NAMES[server].replace('The', 'the')} does not read it"
            finding = UNREAD_VARIABLE.finding(
                at, name=name, reason=reason, hint=_INSTEAD.get(name, "Remove it.")
            )
            # TGI only generates, so a task loses nothing by being ignored.
            yield replace(finding, severity="note") if name == "HF_TASK" else finding
        elif (meant := _meant(name, _READ[server])) and meant not in context.deployment.env:
            yield MISSPELT_VARIABLE.finding(at, name=name, meant=meant)


PLATFORM_LIMIT = Problem(
    "platform-limit",
    "settings",
    "{platform} refuses {what}.",
    "{hint}",
    about="A variable or a setting is outside what the platform's API accepts.",
    remedy="Bring it within the limit. Every variable's value must be a string.",
)


@rule
def platform_accepts(context: CheckContext) -> Iterator[Finding]:
    target = context.deployment.target
    for name, what, hint in _refusals(context, target) if target else ():
        who = "SageMaker" if target == "sagemaker" else "Databricks"
        yield PLATFORM_LIMIT.finding(place_of(context, name), platform=who, what=what, hint=hint)


PLACEHOLDER_TOKEN = Problem(
    "placeholder-token",
    "access",
    "{name} holds a placeholder, and no token.",
    "Set it to a token from huggingface.co/settings/tokens, or remove it for a public model.",
    "warning",
    about="The variable for the Hub's token still holds the placeholder of an example.",
)


@rule
def tokens_are_real(context: CheckContext) -> Iterator[Finding]:
    for name in servers.TOKEN_VARIABLES:
        value = text_of(context, name) or ""
        if _PLACEHOLDER.search(value) and not value.startswith("{{secrets/"):
            yield PLACEHOLDER_TOKEN.finding(place_of(context, name), name=name)


MISSING_VARIABLE = Problem(
    "missing-variable",
    "settings",
    "{server} needs {name}, which is not set.",
    "{hint}",
    about="The container does not find the model unless a variable names it.",
    remedy="Set HF_MODEL_ID, to /opt/ml/model for weights that come from S3.",
)
MODEL_DATA_UNUSED = Problem(
    "model-data-unused",
    "settings",
    "HF_MODEL_ID is {name}, so that model is fetched from the Hub, and the weights in {data} are "
    "not used.",
    "{hint}",
    "warning",
    about="HF_MODEL_ID wins over the model's artifact, so the Hub's model answers and not yours.",
    remedy="Remove HF_MODEL_ID or, for TGI, set it to /opt/ml/model.",
)


@rule
def model_is_the_one_meant(context: CheckContext) -> Iterator[Finding]:
    name, server = text_of(context, "HF_MODEL_ID"), server_of(context)
    data = next((each for each in context.deployment.model_names if each.startswith("s3:")), None)
    # An artifact that is seen to hold only code goes well with a model from the Hub.
    local = next((m for m in context.models if m.snapshot.kind != "hub" and m.stored_bytes), None)
    if local and (data or local.snapshot.kind == "archive"):
        data = local.snapshot.source
    elif context.handler or context.deployment.settings.get("entry_point"):
        data = None
    if name and data and is_hub_id(name) and server in _READ:
        hint = "Set HF_MODEL_ID=/opt/ml/model." if server == "tgi" else "Remove HF_MODEL_ID."
        at = place_of(context, "HF_MODEL_ID")
        yield MODEL_DATA_UNUSED.finding(at, name=name, data=data, hint=hint)
    env = context.deployment.env
    if server == "tgi" and env and not env.keys() & {"HF_MODEL_ID", "MODEL_ID"}:
        hint = "Set it to the Hub id, or to /opt/ml/model for weights that come from S3."
        at = place_of(context, "container")
        yield MISSING_VARIABLE.finding(at, server="TGI", name="HF_MODEL_ID", hint=hint)


@rule
def script_is_run(context: CheckContext) -> Iterator[Finding]:
    server = server_of(context)
    if context.handler and server in ("tgi", "lmi", "vllm", "llama.cpp"):
        yield SCRIPT_NOT_RUN.finding(
            context.handler.where,
            script=context.handler.where.rpartition("/")[2],
            reason=f"{servers.SERVER_NAMES[server]} never looks for the toolkit's hooks",
            hint="Use Moorage or the huggingface-pytorch-inference image, or remove the script.",
        )


TOKEN_LIMITS = Problem(
    "conflicting-token-limits",
    "limits",
    "{name} is {value:,}, and must be {relation} {other}, which is {limit:,}.",
    "Lower {name} to {most}.",
    about="The limits on tokens contradict each other or the model's context.",
    remedy="Keep MAX_INPUT_TOKENS below MAX_TOTAL_TOKENS, and that within the model's context.",
)


@rule
def token_limits_agree(context: CheckContext) -> Iterator[Finding]:
    server = server_of(context)
    if server not in ("tgi", "moorage"):
        return
    prompt = "MAX_INPUT_TOKENS" if text_of(context, "MAX_INPUT_TOKENS") else "MAX_INPUT_LENGTH"
    total, window = "MAX_TOTAL_TOKENS", "the model's context"
    # Each name with what bounds it, and the room that must be left between them.
    bounds = [(total, window, 0)]
    if server == "tgi":
        bounds += [(prompt, total, 1), (total, "MAX_BATCH_TOTAL_TOKENS", 0)]
        bounds += [(prompt, "MAX_BATCH_PREFILL_TOKENS", 0)]
    for name, other, gap in bounds:
        value = count_of(context, name)
        limit = context_length(context) if other == window else count_of(context, other)
        if value and limit and value > limit - gap:
            finding = TOKEN_LIMITS.finding(
                place_of(context, name),
                name=name,
                value=value,
                relation="below" if gap else "at most",
                other=other,
                limit=limit,
                most=limit - gap,
            )
            # TGI runs past the context, and since 3.0 reads long prompts in chunks.
            tolerated = server == "tgi" and other in (window, "MAX_BATCH_PREFILL_TOKENS")
            yield replace(finding, severity="warning") if tolerated else finding


GPU_COUNT_IMPOSSIBLE = Problem(
    "gpu-count", "settings", "{name} is {count}, and {reason}.", "Set it to {right}."
)


@rule
def gpu_count_is_possible(context: CheckContext) -> Iterator[Finding]:
    instance, count = instance_of(context), count_of(context, "SM_NUM_GPUS", "NUM_SHARD")
    if server_of(context) != "tgi" or not (instance and instance.gpus and count):
        return
    heads = context.model.whole.config.get("num_attention_heads") if context.model else None
    if count > instance.gpus:
        reason = f"{instance.name} has only {instance.gpus}"
    elif isinstance(heads, int) and heads % count:
        reason = f"that does not divide the model's {heads} attention heads"
    else:
        return
    name = "SM_NUM_GPUS" if text_of(context, "SM_NUM_GPUS") else "NUM_SHARD"
    right = max(
        n for n in range(1, instance.gpus + 1) if not isinstance(heads, int) or not heads % n
    )
    yield GPU_COUNT_IMPOSSIBLE.finding(
        place_of(context, name), name=name, count=count, reason=reason, right=right
    )


def _valid_values(server: str, name: str) -> Collection[str]:
    if name.endswith("TRUST_REMOTE_CODE"):
        return ("true", "false") if server == "tgi" else TRUTHS
    if name.endswith("QUANTIZE"):
        return QUANTIZE if server == "moorage" else servers.TGI_QUANTIZE
    if name == "DTYPE":
        return DTYPES if server == "moorage" else ("float16", "bfloat16")
    return ()


def _meant(name: str, known: Collection[str]) -> str | None:
    close = difflib.get_close_matches(name.upper()[:100], known, n=1, cutoff=0.88)
    return _MEANT.get(name) or next(iter(close), None)


def _refusals(context: CheckContext, target: str) -> Iterator[tuple[str, str, str]]:
    """Values are never shown, since any may be a secret."""
    env, most = context.deployment.env, limits.MOST_VARIABLES[target]
    if len(env) > most:
        yield "", f"{len(env)} variables, where {most} is the most", "Put the rest in a file."
    for name, value in env.items():
        if not isinstance(value, str | Symbol | Call):
            what = f"{name}, whose value is of type {type(value).__name__} and not a string"
            yield name, what, "Put the value in quotes."
        elif target == "sagemaker" and not re.fullmatch(r"[a-zA-Z_]\w{0,1023}", name, re.ASCII):
            yield name, f"the name {shorten(name, 60)!r}", "Use letters, digits and underscores."
        elif target == "sagemaker" and len(text_of(context, name) or "") > limits.VARIABLE_BYTES:
            what = f"{name}, whose value is longer than {limits.VARIABLE_BYTES:,} bytes"
            yield name, what, "Put it in a file of the model."
    if target != "sagemaker":
        return
    if sum(len(name + (text_of(context, name) or "")) for name in env) > limits.ALL_VARIABLES_BYTES:
        yield "", "variables of more than 32 KB in all", "Put the long ones in a file."
    for name, valid in limits.SETTING_RANGES.items():
        if isinstance(value := context.deployment.settings.get(name), int) and value not in valid:
            steps = f", in steps of {valid.step}" if valid.step > 1 else ""
            yield name, f"{name}={value}", f"Use {valid[0]} to {valid[-1]}{steps}."
