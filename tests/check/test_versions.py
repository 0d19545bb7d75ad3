"""Versions, requirements and imports, against the container."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moorage
from moorage.catalog.containers import TOOLKIT_IMAGES, find_container, image_tag
from moorage.catalog.features import RESTORED_NAMES
from moorage.checks.requirements import implied_requirement, read_requirements
from moorage.handlers import transformers_v4
from support.checking import faults, write

OLD, NEW, CLASH = "library-too-old", "library-too-new", "conflicting-requirements"
LOAD = "import transformers\ntransformers.AutoModel.from_pretrained('/opt/ml/model', {})\n".format
FOUR_BIT = "import transformers\ntransformers.BitsAndBytesConfig(load_in_4bit=True)\n"
SUMMARISE = "from transformers import pipeline\npipeline('summarization')\n"
VISION = "from transformers import AutoModelForVision2Seq\n"
GROUPED = {"model_type": "llama", "num_attention_heads": 8, "num_key_value_heads": 2}
LORA = {"peft_type": "LORA", "base_model_name_or_path": "/absent", "layer_replication": None}
OWN = {"code/own.py": "a = 1"}
WRAPPER = """
import mlflow
from llama_cpp import Llama
class Chat(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input):
        return Llama(context.artifacts["model"])
mlflow.pyfunc.log_model("m", python_model=Chat(), pip_requirements={})
"""


def pins(text):
    return {"code/requirements.txt": text}


def script(text):
    return {"code/inference.py": text + "def model_fn(model_dir):\n    return 1\n"}


def config(**keys):
    return {"config.json": {"model_type": "llama"} | keys}


def logged(*lines):
    return {"notebook.py": WRAPPER.format(list(lines))}


def piped(*lines):
    wrapper = WRAPPER.replace("llama_cpp", "transformers").replace("Llama", "pipeline")
    return {"notebook.py": wrapper.format(list(lines))}


def deployed(torch):
    call = f"HuggingFaceModel(transformers_version='4.28', pytorch_version='{torch}')"
    return {"deploy.py": f"from sagemaker.huggingface import HuggingFaceModel\n{call}.deploy()\n"}


@pytest.mark.parametrize(
    ("code", "files", "failing", "passing"),
    [
        ("unknown-architecture", config(model_type="llava_next"), "4.37", "4.49"),
        ("unknown-architecture", config(model_type="gemma2"), "tgi:2.0.2", "tgi:2.2.0"),
        (OLD, config(**GROUPED), "4.28", "4.37"),
        (OLD, config(rope_scaling={"rope_type": "llama3"}), "4.37", "4.49"),
        (OLD, config(rope_parameters={"rope_theta": 5e5}), "4.51", "5.5"),
        (OLD, config() | {"tokenizer.json": {"model": {"merges": [["a", "b"]]}}}, "4.37", "4.49"),
        (OLD, {"adapter_config.json": LORA}, "4.37", "4.49"),
        ("missing-library", {"adapter_config.json": LORA}, "4.28", "4.49"),
        (OLD, script(FOUR_BIT), "4.28", "4.37"),
        (OLD, script(LOAD("dtype='auto'")), "4.51", "5.5"),
        (NEW, script(LOAD("load_in_8bit=True")), "5.5", "4.51"),
        (NEW, script(VISION), "5.5", None),
        (NEW, pins("transformers==5.5.3"), "4.51", "5.5"),
        ("task-not-in-version", script(SUMMARISE), "5.5", None),
        ("script-import", script("import peft\n"), "4.28", "4.37"),
        ("python-too-old", script("def f(x: int | None): ...\n"), "4.26", "4.28"),
        ("python-too-old", pins("transformers==4.48.0"), "4.17", "4.26"),
        ("library-downgraded", pins("transformers==4.26.0"), "4.28", "4.26"),
        (CLASH, pins("numpy>=2"), "4.37", "4.51"),
        (CLASH, pins("huggingface_hub==0.20.0"), "4.51", "4.37"),
        (CLASH, pins("torch==2.1.0"), "4.51", "4.37"),
        ("unknown-container", pins(""), "4.30", "4.28.1"),
    ],
)
def test_the_container_decides(tmp_path, code, files, failing, passing):
    write(tmp_path, files)
    assert code in faults(tmp_path, container=failing)
    assert code not in faults(tmp_path, container=passing)


def test_one_old_pin_gets_one_fix_that_meets_every_need(tmp_path):
    write(tmp_path, script(FOUR_BIT) | pins("transformers==4.26.0"))
    findings = moorage.check(tmp_path, container="4.28").findings
    fixes = [each.fix for each in findings if "needs transformers" in each.message]
    assert fixes == ["Use the 4.37.0 container or a later one, and remove the pin."] * 2


@pytest.mark.parametrize(
    ("code", "failing", "passing"),
    [
        ("unknown-architecture", config(model_type="lama"), config(model_type="x", auto_map=[1])),
        ("missing-library", config(model_type="timm_wrapper"), config(model_type="vit")),
        ("unknown-import", script("from transformers import AutoTokeniser\n"), script(VISION)),
        ("script-import", script("import timm\n"), script("import timm\n") | pins("timm")),
        ("script-import", script("import own\n"), script("import own\n") | {"code/own.py": ""}),
        (
            "script-import",
            script("from .own import a\n") | OWN,
            script("from own import a\n") | OWN,
        ),
        ("script-import", piped("transformers"), piped("transformers", "torch")),
        (
            "script-import",
            script("import pydantic\n") | deployed("2.0"),
            script("import pydantic\n") | deployed("2.0") | pins("langchain"),
        ),
        (CLASH, pins("a==1\na==2"), pins("a==1\na==2; os_name == 'nt'")),
        ("invalid-requirement", pins("peft=0.5"), pins("peft==0.5 \\\n --hash=sha256:0 # x")),
        ("invalid-requirement", pins("sklearn"), pins("scikit-learn\r\n".encode("utf-16"))),
        ("invalid-requirement", pins("os"), pins("dataclasses")),
        ("invalid-requirement", pins("a==1+cu102"), pins("-f wheels\na==1+cu102")),
        ("local-requirement", pins("a @ file:///croot/a"), pins("./a") | {"code/a/setup.py": ""}),
        (
            "password-in-requirements",
            pins("--extra-index-url https://ci:hunter2@example.org/simple"),
            pins("--extra-index-url https://ci:${TOKEN}@example.org:8443/simple"),
        ),
        (
            "password-in-requirements",
            pins(f"a @ git+https://{'0' * 40}@example.org/acme/a@v1"),
            pins("a @ git+ssh://git@example.org/acme/a@v1"),
        ),
        (
            "password-in-requirements",
            pins("-i https://me@example.org:hunt$er2@example.org/simple"),
            pins("a @ git+https://${TOKEN}:x-oauth-basic@example.org/acme/a"),
        ),
        ("unknown-container", deployed("1.13"), deployed("2.0")),
        ("script-import", logged("numpy==2.0"), logged("llama-cpp-python")),
        ("native-build", logged("llama-cpp-python"), logged("llama-cpp-python -C GGML_NATIVE=OFF")),
        ("unpinned-requirement", logged("llama-cpp-python"), logged("llama-cpp-python==0.3.8")),
        ("unused-requirement", logged("llama-cpp-python", "nltk"), logged("llama-cpp-python")),
        ("desktop-requirement", logged("pynput"), logged("numpy")),
    ],
)
def test_the_files_decide(tmp_path, code, failing, passing):
    assert code in faults(write(tmp_path / "failing", failing))
    assert code not in faults(write(tmp_path / "passing", passing))


@pytest.mark.parametrize(("version", "fails"), [("5.1.0", True), ("4.57.6", False)])
def test_an_old_mlflow_needs_transformers_4(tmp_path, version, fails):
    files = {
        "MLmodel": "mlflow_version: 3.8.1\nflavors:\n  transformers: {}\n",
        "requirements.txt": f"transformers=={version}",
        "conda.yaml": "dependencies:\n- pytorch=1.8.1" + "+cu102" * fails,
    }
    found = faults(write(tmp_path, files))
    assert (NEW in found, "invalid-requirement" in found) == (fails, fails)


@pytest.mark.parametrize("processor", ["cpu", "gpu"])
def test_each_tag_leads_back_to_its_image(processor):
    for image in TOOLKIT_IMAGES:
        assert find_container(f"host/repository:{image_tag(image, processor)}") == image


def test_the_restored_names_are_those_that_scripts_get():
    assert set(RESTORED_NAMES) == {*transformers_v4._RENAMED, *transformers_v4._PIPELINE_TASKS}


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.binary() | st.text("a1=<@;[]#\\/ \n-.whl").map(str.encode))
def test_any_bytes_can_be_read(content):
    for line in read_requirements(content, "r.txt").lines:
        implied_requirement(line)
        assert line.text


@pytest.mark.parametrize("start", ["pip install a -i", "--index-urll", "-r", "transformers @"])
def test_no_finding_repeats_a_password(tmp_path, start):
    (file := tmp_path / "requirements.txt").write_text(f"{start} https://a@b:hunter2@example.org/a")
    findings = moorage.check(file, target="sagemaker").findings
    assert "password-in-requirements" in [finding.code for finding in findings]
    assert "hunter2" not in str(findings)
