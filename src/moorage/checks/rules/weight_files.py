"""Whether a model's weights are all there, whole, and in a format that will be loaded."""

import re
from collections.abc import Iterator
from dataclasses import replace

from moorage.artifact.layout import MODEL_WEIGHTS, WEIGHT_SUFFIXES, is_gguf
from moorage.artifact.model_files import ModelFiles
from moorage.catalog.problems.files import MISSING_WEIGHTS
from moorage.checks.environment import version_of
from moorage.checks.loads import loads_as_saved
from moorage.checks.rules import NOT_CHECKED, CheckContext, Finding, Problem, as_warning, rule
from moorage.checks.rules.model_layout import MODEL_IN_SUBFOLDER
from moorage.core.wording import some

_SHARD = re.compile(r"(model|pytorch_model)-\d+-of-\d+\.(safetensors|bin)")


WRONG_WEIGHT_FORMAT = Problem(
    "wrong-weight-format",
    "weights",
    "{name} is {form}, which {server} does not load.",
    "Put it into the model with load_state_dict, then call save_pretrained.",
    about="The weights are in a format, or under a name, that this server does not load.",
    remedy="Load the model where it was made, and save it with transformers' save_pretrained.",
)
TENSORFLOW_WEIGHTS = WRONG_WEIGHT_FORMAT.variant(
    fix="Load it with transformers 4 and from_tf=True, then call save_pretrained."
)
FLAX_WEIGHTS = WRONG_WEIGHT_FORMAT.variant(
    fix="Load it with transformers 4 and from_flax=True, then call save_pretrained."
)
ONNX_WEIGHTS = WRONG_WEIGHT_FORMAT.variant(
    fix="Use the PyTorch original, or load it in a model_fn."
)
ORIGINAL_WEIGHTS = WRONG_WEIGHT_FORMAT.variant(
    fix="Use the model's transformers edition, or convert it with transformers' script for it."
)
WEIGHTS_IN_SUBFOLDER = MODEL_IN_SUBFOLDER.variant(fix="Move them up, beside config.json.")
_BARE_CHECKPOINT = r"(?!optimizer|scheduler|scaler|rng_state).*\.(pt|pth|ckpt)"
# Each pattern of names, with what such a file is.
_OTHER_FORMATS = (
    (r"tf_model.*\.h5|saved_model\.pb", "a TensorFlow model", TENSORFLOW_WEIGHTS),
    (r".*\.msgpack", "a Flax model", FLAX_WEIGHTS),
    (r".*\.onnx", "an ONNX model", ONNX_WEIGHTS),
    (r"consolidated.*\.(pth|safetensors)", "in its publisher's own format", ORIGINAL_WEIGHTS),
    (_BARE_CHECKPOINT, "a bare PyTorch checkpoint", WRONG_WEIGHT_FORMAT),
)


@rule
def weights_are_present(context: CheckContext) -> Iterator[Finding]:
    for model in context.loaded_models if loads_as_saved(context, "Model|pipeline") else ():
        elsewhere = model.adapter_config is not None or any(map(is_gguf, model.snapshot.files))
        if model.file("config.json") and not model.weights_name and not elsewhere:
            yield from _in_place_of_weights(context, model)


def _in_place_of_weights(context: CheckContext, model: ModelFiles) -> Iterator[Finding]:
    names, kind = model.names, context.loader
    if kind in ("tgi", "lmi", "vllm") and any(name.endswith(".safetensors") for name in names):
        return  # These take whatever has the suffix.
    for pattern, form, problem in _OTHER_FORMATS:
        if name := next((name for name in names if re.fullmatch(pattern, name)), None):
            version = version_of(context, "transformers")
            server = "Moorage" if kind == "moorage" else "transformers with PyTorch"
            finding = problem.finding(model.where(name), name=name, form=form, server=server)
            # Before version 5, a pipeline falls back on TensorFlow where that is installed.
            is_old = kind != "moorage" and (not version or version.major < 5)
            may_load = problem is TENSORFLOW_WEIGHTS and is_old
            if not (may_load and _has_tensorflow(context)):
                yield as_warning(finding, when=may_load)
            return
    below = (name for name in model.snapshot.files if name.rpartition("/")[2] in MODEL_WEIGHTS)
    if nested := next(below, None):
        folder = nested.rpartition("/")[0] + "/"
        yield WEIGHTS_IN_SUBFOLDER.finding(model.where(), what="The weights are", folder=folder)
        return
    others = sorted(name for name in names if name.endswith(WEIGHT_SUFFIXES))
    found = f", and found only {some(others)}" if others else ""
    if any(map(_SHARD.fullmatch, others)):
        found += ", without their index"
    yield MISSING_WEIGHTS.finding(model.where(), found=found)


def _has_tensorflow(context: CheckContext) -> bool:
    deployment = context.deployment
    return "tensorflow_version" in deployment.settings or "tensorflow" in str(deployment.container)


@rule
def weights_are_whole(context: CheckContext) -> Iterator[Finding]:
    for model in context.loaded_models:
        for finding in _damage(model):
            if model.adapter_config is not None:
                finding = replace(finding, fix=f"{finding.fix} {_other_base(context, model)}")
            yield finding


def _damage(model: ModelFiles) -> Iterator[Finding]:
    faults = list(model.weight_faults())
    # A clone without LFS has a pointer for every shard, and one fix for all.
    for code in dict.fromkeys(fault.code for fault in faults):
        first, *rest = (fault for fault in faults if fault.code == code)
        more = f" The same goes for {some(str(f.location).rpartition('/')[2] for f in rest)}."
        yield replace(first, message=first.message + more) if rest else first


def _other_base(context: CheckContext, model: ModelFiles) -> str:
    command = f"moorage serve {model.snapshot.source} --base {model.named_base or 'BASE_MODEL'}"
    first = "remove code/, whose model_fn reads these files, and " if context.model_fn else ""
    return f"Or {first}take the adapter's base from elsewhere: {command}"


STALE_INDEX = Problem(
    "stale-index",
    "weights",
    "The index names {count} tensors that no shard holds: {names}.",
    "The shards and the index come from different saves. Save the model into an empty folder.",
    "warning",
    about="The index of shards lists tensors that are in none of them, so those weights may be "
    "left random.",
)
SHADOWED_WEIGHTS = Problem(
    "shadowed-weights",
    "weights",
    "{name} is loaded, and the shards of {name}.index.json beside it are not.",
    "Delete whichever is left from an earlier save.",
    "warning",
    about="A folder holds a single weights file and a set of shards. The single file wins, even "
    "if the shards are the newer model.",
)


@rule
def index_describes_the_shards(context: CheckContext) -> Iterator[Finding]:
    for model in context.loaded_models:
        name = model.weights_name or ""
        index = model.json(f"{name}.index.json").get("weight_map")
        shards = {*map(str, index.values())} - {name} if isinstance(index, dict) else set()
        if shards and all(model.file(shard) for shard in shards):
            yield SHADOWED_WEIGHTS.finding(model.where(name), name=name)
        if name.endswith(".json") and model.tensors and not any(_damage(model)):
            listed = model.json(name)["weight_map"]
            # Some versions list tied weights that they do not store, so only layers are compared.
            absent = sorted(n for n in listed.keys() - model.tensors if re.search(r"\.\d+\.", n))
            if absent:
                yield STALE_INDEX.finding(model.where(name), count=len(absent), names=some(absent))


PICKLE_ON_TGI = WRONG_WEIGHT_FORMAT.variant(
    fix="TGI would convert it in place, and /opt/ml/model is read-only. Save it with "
    "save_pretrained(folder, safe_serialization=True)."
)
PICKLED_WEIGHTS = NOT_CHECKED.variant(
    message="The tensors' names and shapes could not be checked: the weights are pickled, and "
    "reading a pickle can run code.",
    fix="Save the model as safetensors, with save_pretrained.",
)


@rule
def pickles_suit_the_server(context: CheckContext) -> Iterator[Finding]:
    for model in context.loaded_models:
        name = model.weights_name or ""
        if not name.startswith("pytorch_model"):
            continue
        if context.loader == "tgi" and model.snapshot.kind != "hub":
            yield PICKLE_ON_TGI.finding(model.where(name), name=name, form="a pickle", server="TGI")
        elif not any(_damage(model)):
            yield PICKLED_WEIGHTS.finding(model.where(name))
