"""Weight files, and their tensors against config.json."""

from support.rules import (
    LFS_POINTER,
    SHAPES,
    STOCK,
    TGI,
    WEIGHTS,
    config,
    drop,
    examples,
    fails,
    link,
    llama,
    lora,
    move,
    pair,
    passes,
    path_option,
    pickled,
    put,
    sharded,
    tensors,
    truncate,
    update,
)

INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))


def without(part):
    return tensors({name: shape for name, shape in SHAPES.items() if part not in name})


def prefixed(prefix):
    return tensors({prefix + name: shape for name, shape in SHAPES.items()})


test_files = examples(
    pair("missing-shard", sharded, STOCK, bad=drop(FIRST), says=FIRST),
    pair("missing-weights", sharded, bad=drop(INDEX), says="without their index"),
    fails("invalid-config", sharded, put(INDEX, {"weight_map": {"a": "../b"}})),
    fails("invalid-config", sharded, truncate(INDEX, 40)),
    pair(
        "stale-index",
        sharded,
        bad=update(INDEX, weight_map={"a.1.b": FIRST, "lm_head.weight": SECOND}),
    ),
    pair("shadowed-weights", sharded, tensors(SHAPES), good=drop(FIRST)),
    pair("truncated-weights", bad=truncate(WEIGHTS, 5000)),
    pair("truncated-weights", pickled, bad=truncate("pytorch_model.bin", 3000)),
    pair("not-checked", bad=pickled, says="the weights are pickled"),
    pair("wrong-weight-format", pickled, bad=TGI, good=STOCK),
    fails("wrong-weight-format", move(WEIGHTS, "tf_model.h5"), says="from_tf=True"),
    fails("wrong-weight-format", move(WEIGHTS, "flax_model.msgpack"), says="from_flax=True"),
    fails("wrong-weight-format", move(WEIGHTS, "model.onnx"), says="an ONNX model"),
    fails("wrong-weight-format", move(WEIGHTS, "consolidated.00.pth"), says="its publisher's"),
    fails("wrong-weight-format", move(WEIGHTS, "m.pt"), says="load_state_dict"),
    fails("lfs-pointer", sharded, put(FIRST, LFS_POINTER), put(SECOND, LFS_POINTER)),
    passes("lfs-pointer", put("pytorch_model.bin", LFS_POINTER)),
    pair(
        "dangling-link",
        move(WEIGHTS, "../blob"),
        bad=link(WEIGHTS, "../../blobs/1"),
        good=link(WEIGHTS, "../blob"),
    ),
    fails("model-in-subfolder", move(WEIGHTS, f"weights/{WEIGHTS}"), says="The weights are in"),
)

test_tensors = examples(
    pair("weight-shape-mismatch", bad=config(vocab_size=9), good=config(vocab_size=8)),
    fails("weight-shape-mismatch", config(hidden_size=32)),
    fails("weight-shape-mismatch", config(num_key_value_heads=4)),
    pair("unused-weights", config(num_hidden_layers=1), good=config(num_nextn_predict_layers=1)),
    pair("uninitialised-weights", without("lm_head"), good=config(tie_word_embeddings=True)),
    fails("uninitialised-weights", config(num_hidden_layers=3)),
    fails("uninitialised-weights", without("1.mlp.up_proj")),
    fails("uninitialised-weights", config(architectures=["LlamaForSequenceClassification"])),
    fails("uninitialised-weights", prefixed("module."), says="DataParallel"),
    fails("uninitialised-weights", prefixed("_orig_mod."), says="torch.compile"),
    fails("uninitialised-weights", prefixed("base_model.model."), says="merge_and_unload"),
    pair(
        "empty-tensors",
        bad=tensors(SHAPES | {"lm_head.weight": [0]}),
        good=tensors(SHAPES | {"model.cache": [0]}),
    ),
)

test_a_broken_base_beside_a_whole_adapter_can_come_from_elsewhere = examples(
    pair(
        "missing-shard",
        sharded,
        lora(base_model_name_or_path="meta-llama/Llama-2-7b-chat-hf"),
        drop(FIRST),
        good=[llama("../base", shards=2), path_option("base", "../base")],
        says="--base meta-llama/Llama-2-7b-chat-hf",
    ),
)
