"""The tensors of a checkpoint against what its config.json describes."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from moorage.artifact.model_files import ModelFiles
from moorage.catalog.problems.loading import (
    INCOMPLETE_CHECKPOINT,
    SAVED_WITH_LORA,
    UNINITIALISED_WEIGHTS,
    UNUSED_WEIGHTS,
    WEIGHT_SHAPE_MISMATCH,
)
from moorage.checks.loads import architecture_of, is_causal_lm, loads_as_saved
from moorage.checks.rules import CheckContext, Finding, Problem, as_warning, rule
from moorage.checks.vocabulary import EMBEDDING
from moorage.core.wording import some

# Every layer of these has the same tensors, under Llama's names and of the plain sizes.
_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "granite", "olmo2")
# Their embeddings are as wide as the model.
_UNPROJECTED = (*_LLAMA_LIKE, "bert", "roberta", "xlm-roberta", "distilbert", "gpt2", "phi3", "t5")
_LAYER = re.compile(r"(?:\w+\.)?(?:layers|h|encoder\.layer|transformer\.layer)\.(\d+)\.(.+)")
_HEADS = {
    "ForSequenceClassification": r"classif|score|logits_proj",
    "ForTokenClassification": r"classif|score",
    "ForQuestionAnswering": r"qa_outputs|classif|span_head|decoder|logits|output",
    "ForImageClassification": r"classif|head|fc\.",
}


@rule
def tensors_match_the_config(context: CheckContext) -> Iterator[Finding]:
    for model in context.loaded_models:
        # A model's own code may name and shape its tensors as it likes.
        if not model.has_all_tensors or not model.config or "auto_map" in model.config:
            continue
        is_base = any(model is each.base for each in context.models)
        checks: list[Callable[[ModelFiles], Finding | None]] = [_empty, _wrapped, _shapes, _layers]
        checks += [] if is_base or model.adapter_config else [_head]
        # Only the first finding is reported, because each fault would also trigger later checks.
        if finding := next(filter(None, (check(model) for check in checks)), None):
            tolerated = finding.code == UNUSED_WEIGHTS.code and context.loader != "moorage"
            certain = (loads_as_saved(context) or context.mlflow) and not tolerated
            yield as_warning(finding, when=not certain)


def _number(config: dict[str, Any], *names: str) -> int | None:
    return next((config[name] for name in names if type(config.get(name)) is int), None)


def _report(problem: Problem, model: ModelFiles, names: list[str], detail: str = "") -> Finding:
    facts = {"count": len(names), "names": some(names), "detail": detail}
    architecture = architecture_of(model) or "the model"
    return problem.finding(model.where(), architecture=architecture, **facts)


EMPTY_TENSORS = Problem(
    "empty-tensors",
    "weights",
    "{count} tensors were saved empty or flattened: {names}.",
    "Gather the weights before saving: stage3_gather_16bit_weights_on_model_save or "
    "zero_to_fp32.py for DeepSpeed, FULL_STATE_DICT for FSDP.",
    about="The model was saved while DeepSpeed ZeRO-3 or FSDP had its weights split among "
    "processes, so the file holds placeholders.",
)


def _empty(model: ModelFiles) -> Finding | None:
    names = [
        name
        for name, tensor in model.tensors.items()
        if (name.endswith(".weight") and tensor.shape == (0,))
        or (EMBEDDING.search(name) and len(tensor.shape) < 2)
        or name.endswith("_flat_param")
    ]
    return _report(EMPTY_TENSORS, model, names) if names else None


# Each key is the pattern that a wrapper leaves in the names of the tensors.
_WRAPPERS = {
    r"^base_model\.model\.|\.(lora_A|base_layer)\.": SAVED_WITH_LORA,
    r"^module\.": UNINITIALISED_WEIGHTS.variant(
        fix="It was saved inside DataParallel: save model.module instead."
    ),
    r"(^|\.)_orig_mod\.": UNINITIALISED_WEIGHTS.variant(
        fix="It was saved after torch.compile: save model._orig_mod instead."
    ),
}


def _wrapped(model: ModelFiles) -> Finding | None:
    for pattern, problem in _WRAPPERS.items():
        if names := list(filter(re.compile(pattern).search, model.tensors)):
            plain = (re.sub(pattern, ".", name).lstrip(".") for name in names)
            detail = f" It holds others instead: {some(names, 2)}."
            return _report(problem, model, list(dict.fromkeys(plain)), detail)
    return None


def _shapes(model: ModelFiles) -> Finding | None:
    wrong = [
        f"{name} is {list(tensor.shape)}, not {list(shape)}"
        for name, shape in _expected_shapes(model)
        if (tensor := model.tensors.get(name)) and tensor.shape != shape
    ]
    return _report(WEIGHT_SHAPE_MISMATCH, model, wrong) if wrong else None


def _expected_shapes(model: ModelFiles) -> Iterator[tuple[str, tuple[int, ...]]]:
    config, kind = model.config, model.config.get("model_type")
    text = model.text_config
    hidden = _number(text, "hidden_size", "n_embd", "d_model", "dim")
    packed = "quantization_config" in config or "quantization" in config
    embeddings = {name: t.shape for name, t in model.tensors.items() if EMBEDDING.search(name)}
    # Mllama keeps eight rows more than it declares.
    if len({*embeddings.values()}) == 1 and kind != "mllama":
        name, (rows, width, *_) = next(iter(embeddings.items()))
        width = hidden if hidden and kind in _UNPROJECTED and not packed else width
        yield name, (_number(text, "vocab_size") or rows, width)
    heads = _number(config, "num_attention_heads")
    if kind in _LLAMA_LIKE and hidden and heads and not packed:
        if inner := _number(config, "intermediate_size"):
            yield "model.layers.0.mlp.up_proj.weight", (inner, hidden)
        if shared := _number(config, "num_key_value_heads") or (kind == "llama" and heads):
            # The others have a default of their own for head_dim.
            derived = hidden // heads if kind in ("llama", "mistral", "qwen2") else 0
            if each := _number(config, "head_dim") or derived:
                yield "model.layers.0.self_attn.k_proj.weight", (shared * each, hidden)
    if architecture_of(model).endswith(("SequenceClassification", "TokenClassification")):
        labels, head = config.get("id2label"), model.tensors.get("classifier.weight")
        if isinstance(labels, dict) and head:
            yield "classifier.weight", (len(labels), *head.shape[1:])


def _layers(model: ModelFiles) -> Finding | None:
    config = model.config
    declared = _number(config, "num_hidden_layers", "n_layer", "n_layers")
    composite = any(isinstance(part, dict) and "model_type" in part for part in config.values())
    layers: dict[int, dict[str, str]] = {}
    for found in filter(None, map(_LAYER.fullmatch, model.tensors)):
        layers.setdefault(int(found[1]), {})[found[2]] = found[0]
    if not declared or not layers or composite or config.get("is_encoder_decoder"):
        return None
    first = min(layers)
    uniform = config.get("model_type") in _LLAMA_LIKE and "quantization_config" not in config
    missing = [
        name.replace(f".{first}.", f".{layer}.", 1)
        for layer in range(min(declared, len(layers) + 1000))
        for part, name in layers[first].items()
        if layer not in layers
        or (uniform and part.endswith("weight") and part not in layers[layer])
    ]
    if missing:
        detail = f" config.json describes {declared} layers, and the files hold {len(layers)}."
        return _report(
            INCOMPLETE_CHECKPOINT, model, missing, detail if len(layers) != declared else ""
        )
    spare = [name for layer in layers if layer >= declared for name in layers[layer].values()]
    if spare and not config.get("num_nextn_predict_layers"):
        return _report(UNUSED_WEIGHTS, model, spare)
    return None


UNTIED_HEAD = INCOMPLETE_CHECKPOINT.variant(
    fix=f"{INCOMPLETE_CHECKPOINT.fix} If its head was tied, set tie_word_embeddings to true."
)


def _head(model: ModelFiles) -> Finding | None:
    architecture, config = architecture_of(model), model.config
    for suffix, pattern in _HEADS.items():
        outer = (name for name in model.tensors if not _LAYER.fullmatch(name))
        if architecture.endswith(suffix) and not any(re.search(pattern, name) for name in outer):
            return _report(INCOMPLETE_CHECKPOINT, model, ["the weights of its head"])
    # Unless told otherwise, Gemma ties its head to its embeddings.
    tied = config.get("tie_word_embeddings", "gemma" in str(config.get("model_type")))
    if is_causal_lm(model) and config.get("model_type") in _LLAMA_LIKE and not tied:
        parts = ("lm_head", "embed_tokens")
        if absent := [part for part in parts if not any(part in name for name in model.tensors)]:
            return _report(UNTIED_HEAD, model, [f"{part}.weight" for part in absent])
    return None
