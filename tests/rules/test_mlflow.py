"""MLflow models: the notebook that logs one, its folder, and the bodies that it takes."""

import json

from support.programs import GGUF_NOTEBOOK, TRANSFORMERS_NOTEBOOK
from support.rules import (
    edit,
    empty,
    examples,
    fails,
    ignore,
    pair,
    payload,
    put,
    script,
    script_alone,
)

NOTEBOOK = script_alone(GGUF_NOTEBOOK)
TUTORIAL = script(TRANSFORMERS_NOTEBOOK)
MLMODEL = """
flavors: {python_function: {artifacts: {model: {path: artifacts/a.txt}}}}
signature: {inputs: '[{"name": "messages", "type": "array"}]', outputs: '[]'}
"""
FOLDER = [empty, put("MLmodel", MLMODEL), put("artifacts/a.txt", "a")]
SIGNATURE = {
    "inputs": json.dumps([{"type": "string", "name": "text", "required": True}]),
    "outputs": json.dumps([{"type": "string"}]),
    "params": json.dumps([{"type": "long", "name": "top_k", "default": 5}]),
}
FLAVORS = {"python_function": {"loader_module": "mlflow.pyfunc.model"}}
SIGNED = [empty, put("MLmodel", {"flavors": FLAVORS, "signature": SIGNATURE})]

test_notebooks = examples(
    pair("path-outside-model", NOTEBOOK, bad=edit('context.artifacts["model"]', "PATH")),
    pair("missing-artifact", NOTEBOOK, bad=edit('{"model": PATH}', '{"weights": PATH}')),
    pair(
        "missing-signature",
        NOTEBOOK,
        bad=edit(", signature=signature", ""),
        good=edit("signature=signature", "input_example='a'"),
    ),
    fails("missing-signature", NOTEBOOK, edit('("a", "b")', '("a")'), says="has no outputs"),
    pair("signature-mismatch", NOTEBOOK, bad=edit("model_input):", "model_input: list[str]):")),
    pair(
        "hook-signature",
        NOTEBOOK,
        ignore("undefined-name"),
        bad=edit("(self, context):", "(self, ctx):"),
    ),
    pair("missing-library", TUTORIAL, bad=edit(', "accelerate==0.31.0"', "")),
    pair("no-gpu", TUTORIAL, bad=edit("GPU_SMALL", "CPU")),
    pair(
        "undefined-name",
        TUTORIAL,
        bad=edit("folder = ", "dbutils.secrets.get('a', 'b'); folder = "),
        says="An endpoint has no dbutils",
    ),
    fails(
        "undefined-name",
        TUTORIAL,
        edit("folder = ", "spark.sql('a'); folder = "),
        says="no Spark session",
    ),
)

test_folders = examples(
    pair("missing-signature", FOLDER, bad=edit("outputs", "params", "MLmodel")),
    pair("signature-mismatch", FOLDER, bad=edit("array", "any", "MLmodel")),
    pair("missing-artifact", FOLDER, bad=edit("a.txt", "b.txt", "MLmodel")),
    pair("invalid-mlmodel", FOLDER, bad=edit("flavors:", "[", "MLmodel")),
    fails(
        "not-checked",
        FOLDER,
        put("m.pkl", b""),
        edit("{artifacts:", "{python_model: m.pkl, artifacts:", "MLmodel"),
        says="it is a pickle",
    ),
)

test_bodies = examples(
    pair(
        "invalid-payload",
        SIGNED,
        bad=payload({"dataframe_records": [{"txt": "a"}]}),
        good=payload({"dataframe_records": [{"text": "a"}], "params": {"top_k": 1}}),
    ),
    fails("invalid-payload", SIGNED, payload({"text": "a"}), says="exactly one of"),
    pair(
        "dropped-keys",
        SIGNED,
        bad=payload({"inputs": {"text": "a"}, "parameters": {"top_k": 1}}),
        good=payload({"inputs": {"text": "a"}, "params": {"top_k": 1}}),
    ),
    fails("dropped-keys", SIGNED, payload({"inputs": {"text": "a"}, "params": {"top_p": 1}})),
    fails("dropped-keys", SIGNED, payload({"inputs": {"text": "a", "b": 1}}), says="Declare it"),
)
