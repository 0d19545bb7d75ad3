"""An inference script's hooks, and code that cannot be parsed."""

from support.programs import GGUF_NOTEBOOK, HANDLER
from support.rules import edit, examples, fails, handler, pair, script, script_alone

HOOKS = script(HANDLER)
NOTEBOOK = [script_alone(GGUF_NOTEBOOK)]
IN_CLASS = "class Handler:\n    def predict_fn(self, data, model):\n        return 1\n"


def jupyter(*sources):
    cells = [{"cell_type": "code", "source": source} for source in sources]
    return script({"cells": cells}, "a.ipynb")


test_definitions = examples(
    pair("script-syntax", handler(HANDLER), bad=handler("def model_fn(model_dir:\n")),
    pair("cell-syntax", NOTEBOOK, bad=edit("# MAGIC %pip install mlflow", "def (")),
    pair("invalid-notebook", bad=script("print(1)", "a.ipynb"), good=jupyter("print(1)")),
    pair(
        "hook-signature",
        HOOKS,
        bad=edit("predict_fn(data,", "predict_fn(self, data,"),
        good=edit("(data, model)", "(data, model, context)"),
    ),
    fails("hook-signature", HOOKS, edit("def predict_fn", "async def predict_fn"), says="async"),
    fails(
        "hook-signature",
        jupyter(
            "!pip install a", "%%writefile code/inference.py\ndef predict_fn(self, data): return 1"
        ),
        says="a.ipynb:cell 2:2\n",
    ),
    pair(
        "misspelt-hook",
        HOOKS,
        bad=edit("output_fn", "ouput_fn"),
        good=edit("output_fn", "_ouput_fn"),
    ),
    pair(
        "hook-in-class",
        bad=handler(IN_CLASS),
        good=handler(IN_CLASS + "predict_fn = Handler().predict_fn\n"),
    ),
    pair(
        "conflicting-hooks",
        HOOKS,
        edit("output_fn(", "transform_fn(model, body, "),
        good=edit("predict_fn", "_predict"),
    ),
    pair(
        "no-hooks",
        bad=handler("def run(data):\n    return 1\n"),
        good=handler("def handle(data, context):\n    return 1\n"),
    ),
    pair("swapped-hook-arguments", HOOKS, bad=edit("(data, model)", "(model, data)")),
)

test_logic = examples(
    pair(
        "hook-returns-nothing",
        HOOKS,
        bad=edit("return str", "str"),
        good=edit("return str", "yield str"),
    ),
    pair("tuple-answer", HOOKS, bad=edit("str(prediction)", "str(prediction), accept")),
    pair(
        "read-only-folder",
        HOOKS,
        bad=edit('"/tmp/log"', 'f"{model_dir}/log"'),
        good=edit('"/tmp/log", "w"', 'f"{model_dir}/log"'),
    ),
    pair("body-tokenized", HOOKS, bad=edit('["inputs"]', "")),
    pair(
        "undefined-name",
        HOOKS,
        bad=edit(", AutoTokenizer\n", "\n"),
        says="Add `from transformers import AutoTokenizer`.",
    ),
    pair("undefined-name", NOTEBOOK, bad=edit("display(spark)", "display(frame)")),
)
