"""Requirements: their lines, their pins, and the imports that they must supply."""

import pytest

from support.rules import (
    STOCK,
    check,
    container,
    edit,
    empty,
    examples,
    fails,
    handler,
    ignore,
    only,
    pair,
    put,
    requirements,
    script_alone,
)

CONFLICT = "conflicting-requirements"
OWN = put("code/own.py", "a = 1")
MLMODEL = [empty, put("MLmodel", "flavors:\n  transformers: {}\n")]
WRAPPER = """
import mlflow
from llama_cpp import Llama
class Chat(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input):
        return Llama(model_input)
mlflow.pyfunc.log_model("m", python_model=Chat(), input_example="a", pip_requirements={})
"""
PIPELINE = [edit("llama_cpp", "transformers"), edit("Llama", "pipeline")]
PORTABLE = "llama-cpp-python==0.3.8 -C GGML_NATIVE=OFF"


def imports(text):
    return [empty, handler(f"{text}\ndef model_fn(model_dir):\n    return 1\n")]


def logged(*lines):
    return script_alone(WRAPPER.format(list(lines)))


def lines(expected, bad, good, says=""):
    return pair(expected, bad=requirements(bad), good=requirements(good), says=says)


test_lines = examples(
    lines("invalid-requirement", "peft=0.5", "peft==0.5 \\\n --hash=sha256:0 # x", "peft==0.5."),
    lines("invalid-requirement", "pip install a", "a", "Leave out the command"),
    lines("invalid-requirement", "'a', 'b'", "a\nb", "no quotes or commas"),
    lines("invalid-requirement", "--upgrade", "--pre", "no such option"),
    lines("invalid-requirement", "sklearn", "scikit-learn\r\n".encode("utf-16")),
    lines("invalid-requirement", "os", "dataclasses"),
    lines("invalid-requirement", "pywin32", "pywin32; os_name == 'nt'"),
    lines("invalid-requirement", "a==1+cu102", "-f wheels\na==1+cu102"),
    pair(
        "invalid-requirement",
        MLMODEL,
        put("conda.yaml", "dependencies:\n- pytorch=1.8.1+cu102"),
        good=edit("+cu102", "", "conda.yaml"),
    ),
    lines("not-checked", "-r base.txt", "-c base.txt"),
    fails("local-requirement", requirements("a @ file:///croot/a")),
    pair("local-requirement", requirements("./a"), good=put("code/a/setup.py", "")),
    lines(
        "password-in-requirements",
        "--extra-index-url https://ci:hunter2@example.org/simple",
        "--extra-index-url https://ci:${TOKEN}@example.org:8443/simple",
    ),
    lines(
        "password-in-requirements",
        f"a @ git+https://{'0' * 40}@example.org/acme/a@v1",
        "a @ git+ssh://git@example.org/acme/a@v1",
    ),
    lines(
        "password-in-requirements",
        "-i https://me@example.org:hunt$er2@example.org/simple",
        "a @ git+https://${TOKEN}:x-oauth-basic@example.org/acme/a",
    ),
)

test_pins = examples(
    lines(CONFLICT, "a==1\na==2", "a==1\na==2; os_name == 'nt'"),
    pair(CONFLICT, requirements("numpy>=2"), bad=container("4.37"), good=STOCK),
    pair(CONFLICT, requirements("huggingface_hub==0.20.0"), bad=STOCK, good=container("4.37")),
    pair(
        CONFLICT,
        requirements("torch==2.1.0"),
        ignore("library-downgraded"),
        bad=STOCK,
        good=container("4.37"),
    ),
    pair(
        "library-downgraded",
        empty,
        requirements("transformers==4.26.0"),
        bad=container("4.28"),
        good=container("4.26"),
    ),
)

test_imports = examples(
    pair(
        "not-checked",
        imports("import timm"),
        requirements("timm"),
        bad=only("code/inference.py"),
        says="Name the whole folder.",
    ),
    pair("script-import", imports("import peft"), bad=container("4.28"), good=container("4.37")),
    pair("script-import", imports("import timm"), good=requirements("timm"), says="Add timm to"),
    pair("script-import", imports("import own"), good=OWN, says="or ship own.py"),
    pair(
        "script-import",
        bad=[imports("from .own import a"), OWN],
        good=[imports("from own import a"), OWN],
    ),
    pair(
        "script-import",
        imports("import pydantic"),
        container("4.28"),
        good=requirements("langchain"),
    ),
    pair(
        "script-import",
        bad=[logged("transformers==4.57.6"), PIPELINE],
        good=[logged("transformers==4.57.6", "torch==2.6.0"), PIPELINE],
    ),
    pair("script-import", bad=logged("numpy==2.0"), good=logged(PORTABLE)),
)

test_endpoint_builds = examples(
    pair("native-build", bad=logged("llama-cpp-python==0.3.8"), good=logged(PORTABLE)),
    pair("unpinned-requirement", logged(PORTABLE), bad=edit("==0.3.8", "")),
    pair(
        "unused-requirement",
        ignore("unpinned-requirement"),
        bad=logged(PORTABLE, "nltk"),
        good=logged(PORTABLE, "numpy"),
    ),
    pair(
        "desktop-requirement",
        bad=logged(PORTABLE, "pynput==1.7"),
        good=logged(PORTABLE, "numpy==2.0"),
    ),
)


@pytest.mark.parametrize("start", ["pip install a -i", "--index-urll", "-r", "transformers @"])
def test_no_finding_repeats_a_password(tmp_path, start):
    findings = check(tmp_path, requirements(f"{start} https://a@b:hunter2@example.org/a"))
    assert "password-in-requirements" in [finding.code for finding in findings]
    assert "hunter2" not in str(findings)
