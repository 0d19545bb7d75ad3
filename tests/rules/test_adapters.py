"""PEFT adapters."""

from support.rules import (
    STOCK,
    container,
    drop,
    empty,
    examples,
    fails,
    handler,
    ignore,
    llama,
    lora,
    only,
    pair,
    passes,
    path_option,
    put,
    script,
    update,
)

ADAPTER_WEIGHTS = "adapter_model.safetensors"
BASE = llama("../base")
ALONE = [empty, BASE, lora(base_model_name_or_path="/training/machine/base")]
# This container has neither peft nor a transformers that loads adapters.
OLD_STOCK = [container("4.28"), ignore("library-too-old", "missing-library")]
RESIZES = script("def fit(model, t):\n    model.resize_token_embeddings(len(t))\n")


def record_base(workspace):
    base = str(workspace.model.parent / "base")
    workspace.apply(update("adapter_config.json", base_model_name_or_path=base))


def on_the_base(workspace):
    workspace.apply([only("../base"), {"adapter": [str(workspace.model)]}])


def with_head(rows):
    return lora(extra={"base_model.model.lm_head.weight": [rows, 16]})


test_examples = examples(
    pair("missing-adapter-files", lora(), bad=drop(ADAPTER_WEIGHTS), says="has no weights"),
    fails("missing-adapter-files", lora(), drop("adapter_config.json"), says="warning["),
    pair(
        "empty-adapter",
        lora(),
        drop(ADAPTER_WEIGHTS),
        bad=put("adapter_model.bin", b"0" * 443),
        good=put("adapter_model.bin", b"0" * 4430),
    ),
    fails("empty-tensors", lora(extra={"base_model.model.score.weight": [0]})),
    pair("unsupported-adapter", lora(peft_type="PREFIX_TUNING"), good=STOCK, says="Use a LoRA"),
    pair("adapter-mismatch", bad=lora(width=24), good=lora()),
    pair("adapter-mismatch", bad=lora(layer=5), good=lora(layer=1)),
    pair("adapter-mismatch", bad=lora(rank=8), good=lora(rank=8, r=8)),
    fails("adapter-mismatch", lora(target_modules=["c_attn"])),
    pair("unknown-adapter-base", ALONE, good=path_option("base", "../base")),
    passes("unknown-adapter-base", ALONE, on_the_base),
    passes("unknown-adapter-base", ALONE, record_base),
    pair("invalid-option", BASE, path_option("base", "../base"), good=lora(), says="a whole model"),
    pair("adapter-not-applied", lora(), bad=OLD_STOCK, good=STOCK),
    pair("adapter-without-model", ALONE, record_base, bad=OLD_STOCK, good=STOCK),
    pair(
        "unused-by-model-fn",
        ALONE,
        path_option("base", "../base"),
        bad=handler("def model_fn(model_dir):\n    return 1\n"),
        good=handler("def predict_fn(data, model):\n    return 1\n"),
    ),
    pair("embeddings-shrunk", RESIZES, bad=with_head(8), good=with_head(4)),
)
