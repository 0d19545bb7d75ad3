"""Folders, archives and packages, and the configs in them."""

from support.rules import (
    STOCK,
    TGI,
    WEIGHTS,
    archive,
    config,
    drop,
    edit,
    empty,
    env,
    examples,
    fails,
    handler,
    link,
    move,
    pair,
    passes,
    put,
    script,
    script_alone,
    truncate,
    update,
)

HOOK = "def predict_fn(data, model):\n    return model(data['inputs'])\n"
OWN_LOADER = "import torch\ndef model_fn(model_dir):\n    return torch.load(model_dir + '/m.pt')\n"
AUTO_MAP = {"AutoConfig": "acme.C", "AutoModelForCausalLM": "acme.M"}
OWN_CODE = config(model_type="acme", auto_map=AUTO_MAP)
TRUSTED = {"trust_remote_code": True}
OPTIMIZER = [put("optimizer.pt", b""), truncate("optimizer.pt", 10**9)]
MANIFEST = {
    "format": 1,
    "name": "m",
    "target": "sagemaker",
    "moorage_version": "0.1.0",
    "files": {},
}
LOADS = "from transformers import AutoModel\nAutoModel.from_pretrained('./model')\n"

test_folders = examples(
    pair("not-a-model", bad=drop("config.json"), says="save_pretrained"),
    pair(
        "not-a-model",
        move(WEIGHTS, "m.pt"),
        drop("config.json"),
        good=handler(OWN_LOADER + HOOK),
        says="What torch.save wrote",
    ),
    fails("not-a-model", empty, put("inner.tar.gz", b""), says="Name inner.tar.gz itself"),
    fails("not-a-model", empty, put("model_index.json", {}), says="diffusers"),
    pair("model-unreachable", script_alone(LOADS), bad=edit("./model", "./absent")),
    pair("misplaced-script", bad=put("inference.py", HOOK), good=handler(HOOK), says="Move it"),
    pair(
        "misplaced-script",
        put("code/handler.py", HOOK),
        good=env(SAGEMAKER_PROGRAM="handler.py"),
        says="Rename it",
    ),
    fails("misplaced-script", put("inference.py", f"async {HOOK}"), says="defines predict_fn"),
    passes(
        "misplaced-script", link("loop", "."), put(".venv/x.py", HOOK), put("._config.json", b"\0")
    ),
    pair("missing-script", env(SAGEMAKER_PROGRAM="handler.py"), good=put("code/handler.py", HOOK)),
    pair("training-leftovers", OPTIMIZER, bad=STOCK),
)

test_archives = examples(
    pair("model-in-subfolder", archive(top="llama"), bad=STOCK, says="-C llama ."),
    pair("model-in-subfolder", bad=archive(top="opt/ml/model"), good=archive()),
    pair("model-in-subfolder", STOCK, bad=archive(top="opt/ml/model"), good=archive()),
    fails(
        "model-in-subfolder", archive(top="llama", entry="notes.md"), STOCK, says="Move the files"
    ),
    pair("archive-not-gzip", bad=archive(mode="w"), good=archive(), says="warning["),
    fails("archive-not-gzip", archive(mode="w"), STOCK, says="error["),
    pair("unsafe-archive", bad=archive(entry="../up"), good=archive(entry="..up")),
    fails("unsafe-archive", archive(entry="../up"), STOCK),
    fails("unsafe-archive", archive(entry="vocab.txt", link_to="../../blobs/1")),
    fails("unsafe-archive", archive(entry="vocab.txt", link_to="../../blobs/1"), STOCK),
    pair("link-in-archive", archive(entry="copy.json", link_to="config.json"), bad=STOCK),
    pair("macos-metadata-files", archive(entry="._model.safetensors"), bad=TGI, good=STOCK),
    passes("macos-metadata-files", archive(entry="._model.safetensors")),
    pair("broken-archive", archive(), bad=truncate("../model.tar.gz", 300)),
)

test_packages = examples(
    pair("newer-package", put("moorage.json", MANIFEST), bad=update("moorage.json", format=999)),
    pair(
        "damaged-package",
        put("moorage.json", MANIFEST | {"files": {"a.md": {"size": 1, "sha256": ""}}}),
        bad=put("a.md", "ab"),
        good=put("a.md", "a"),
    ),
)

test_configs = examples(
    fails("invalid-config", put("config.json", '{"model_type": "llama",}')),
    fails("invalid-config", edit('"model_type"', '"type"', "config.json"), says="no model_type"),
    pair("invalid-config", put("generation_config.json", b"\xef\xbb\xbf{}"), bad=STOCK),
    pair(
        "invalid-generation-config",
        STOCK,
        put("generation_config.json", {"do_sample": False, "temperature": 0}),
        bad=update("generation_config.json", do_sample=True),
    ),
    pair("remote-code-needed", OWN_CODE, put("acme.py", ""), good=TRUSTED),
    pair(
        "remote-code-needed",
        OWN_CODE,
        put("acme.py", ""),
        STOCK,
        good=env(HF_TRUST_REMOTE_CODE="true"),
        says="set HF_TRUST_REMOTE_CODE=true",
    ),
    pair(
        "remote-code-needed",
        OWN_CODE,
        put("acme.py", ""),
        script(LOADS),
        good=edit("')", "', trust_remote_code=True)"),
        says="pass trust_remote_code=True",
    ),
    pair("missing-model-code", OWN_CODE, TRUSTED, good=put("acme.py", "")),
    passes("missing-model-code", config(auto_map=AUTO_MAP)),
)
