import json

import pytest

from moorage.catalog.servers import FOREIGN_PARAMETERS, GENERATE_PARAMETERS
from moorage.tasks.parameters import TextParameters
from support.checking import faults, write
from support.headers import sparse_llama

TINY = {"layers": 1, "hidden": 8, "intermediate": 8, "heads": 2, "kv_heads": 2}
MOORAGE, STOCK, TGI = {}, {"container": "4.51"}, {"container": "tgi:3.3.6"}
LLAVA = """
    from sagemaker.huggingface import HuggingFaceModel

    hub = {{"HF_MODEL_ID": "models/hub/llava-v1.6-vicuna-13b-hf", "HF_TASK": "image-to-text",
           "HF_MODEL_QUANTIZE": "true"}}
    model = HuggingFaceModel(transformers_version="4.51", pytorch_version="2.6",
                             py_version="py312", env=hub)
    predictor = model.deploy(initial_instance_count=1, instance_type="ml.p2.xlarge")
    predictor.predict({{"inputs": "http://127.0.0.1/a.png", "prompt": {!r}}})
"""


@pytest.fixture
def model(tmp_path):
    return sparse_llama(tmp_path / "model", **TINY)


def codes(model, server, env=(), **options):
    located = {"HF_MODEL_ID": "/opt/ml/model"} if server is TGI else {}
    return list(faults(model, **server, env=located | dict(env), **options))


def asking(**parameters):
    return {"inputs": "Hello", "parameters": parameters}


@pytest.mark.parametrize(
    ("server", "env", "expected"),
    [
        (STOCK, {"HF_TASK": "text-generation", "MY_OWN": "1", "SAGEMAKER_PROGRAM": ""}, ""),
        (STOCK, {"HF_TASK": "text-generaton"}, "unknown-task"),
        (MOORAGE, {"HF_TASK": "text-generaton"}, "unknown-task"),
        (STOCK, {"HF_TASK": "text-classification"}, "task-mismatch"),
        (MOORAGE, {"HF_TASK": "feature-extraction"}, ""),
        (STOCK, {"HF_MODEL_QUANTIZE": "bitsandbytes"}, "ignored-setting"),
        (MOORAGE, {"HF_MODEL_QUANTIZE": "bitsandbytes"}, ""),
        (MOORAGE, {"HF_MODEL_QUANTIZE": "true"}, "invalid-variable"),
        (MOORAGE, {"MAX_BATCH_PREFILL_TOKENS": "1"}, "ignored-setting"),
        (STOCK, {"HF_TRUST_REMOTE_CODE": "maybe"}, "invalid-variable"),
        (STOCK, {"HF_TAKS": "x", "HF_MODELID": "x"}, "misspelt-variable"),
        (TGI, {"SM_NUM_GPUS": 1}, "platform-limit"),
        (STOCK, {"LONG": "x" * 1025}, "platform-limit"),
        (STOCK, {"LONG": "x" * 1024}, ""),
        (TGI, {"HUGGING_FACE_HUB_TOKEN": "<REPLACE WITH YOUR TOKEN>"}, "placeholder-token"),
        (TGI, {"HUGGING_FACE_HUB_TOKEN": "hf_" + "a1" * 17}, ""),
        (TGI, {"MAX_INPUT_LENGTH": "2048", "MAX_TOTAL_TOKENS": "2048"}, "conflicting-token-limits"),
        (TGI, {"MAX_INPUT_LENGTH": "2047", "MAX_TOTAL_TOKENS": "2048"}, ""),
        (MOORAGE, {"MAX_TOTAL_TOKENS": "8192"}, "conflicting-token-limits"),
        ({**TGI}, {"SM_NUM_GPUS": "1"}, "missing-variable"),
    ],
)
def test_variables(model, server, env, expected):
    assert codes(model, server, env) == expected.split()


def test_a_secret_is_never_shown(model):
    found = faults(model, env={"HF_TOKEN": "your-secret" * 100})
    assert len(found) == 2
    assert "secret" not in str(found)


@pytest.mark.parametrize(("count", "expected"), [("1", []), ("4", ["gpu-count"])])
def test_tgi_cannot_use_more_gpus_than_there_are(model, count, expected):
    assert codes(model, TGI, {"SM_NUM_GPUS": count}, instance="ml.g5.xlarge") == expected


@pytest.mark.parametrize(("name", "found"), [("org/model", True), ("/opt/ml/model", False)])
def test_a_hub_id_wins_over_the_artifact(tmp_path, model, name, found):
    script = f"""
        from sagemaker.huggingface import HuggingFaceModel
        HuggingFaceModel(model_data="s3://bucket/model.tar.gz", env={{"HF_MODEL_ID": "{name}"}})
    """
    write(tmp_path, {"deploy.py": script})
    assert ("model-data-unused" in faults(tmp_path / "deploy.py", model)) == found


def test_hooks_read_the_body_except_under_tgi(model):
    write(model, {"code/inference.py": "def predict_fn(data, model):\n    return data['text1']\n"})
    assert codes(model, STOCK, payload={"text1": "Hello"}) == []
    assert "script-not-run" in codes(model, TGI)


@pytest.mark.parametrize(
    ("architecture", "server", "code", "found"),
    [
        ("LlamaModel", STOCK, "task-not-inferred", True),
        ("LlamaModel", MOORAGE, "task-not-inferred", False),
        ("WhisperForConditionalGeneration", STOCK, "task-mismatch", True),
        ("T5ForConditionalGeneration", STOCK, "task-mismatch", False),
    ],
)
def test_inferred_tasks(tmp_path, architecture, server, code, found):
    model = sparse_llama(tmp_path, **TINY, architectures=[architecture])
    assert (code in codes(model, server)) == found


@pytest.mark.parametrize(
    ("server", "body", "expected"),
    [
        (STOCK, asking(do_sample=True, temperature=0.7, penalty_alpha=0.5), ""),
        (STOCK, {"inputs": [{"role": "user", "content": "Hi"}]}, ""),
        (STOCK, {"text_inputs": "Hello"}, "invalid-payload"),
        (STOCK, {"inputs": {"text": "Hello"}}, "invalid-payload"),
        (STOCK, {"messages": [{"role": "user", "content": "Hi"}]}, "invalid-payload"),
        (MOORAGE, {"messages": [{"role": "user", "content": "Hi"}]}, ""),
        (STOCK, {"inputs": "Hello", "max_new_tokens": 2}, "dropped-keys"),
        (MOORAGE, {"inputs": "Hello", "max_new_tokens": 2}, ""),
        (STOCK, asking(stop=["."]), "unknown-parameter"),
        (MOORAGE, asking(stop=["."]), ""),
        (MOORAGE, asking(temprature=1), "unknown-parameter"),
        (STOCK, asking(do_sample=True, temperature=0), "invalid-payload"),
        (TGI, asking(top_p=1.0), "invalid-payload"),
        (TGI, asking(top_p=0.9, stop=["."]), ""),
        (TGI, {"inputs": ["a", "b"]}, "invalid-payload"),
        (TGI, asking(max_new_tokens=4096), "context-exceeded"),
        (TGI, asking(max_new_tokens=4000), ""),
        (TGI, {"inputs": "a" * 2_000_001}, "body-too-large"),
        (MOORAGE, {"inputs": "a" * 2_000_001}, ""),
    ],
)
def test_bodies(model, server, body, expected):
    assert codes(model, server, payload=body) == expected.split()


@pytest.mark.parametrize(
    ("server", "name", "content", "expected"),
    [
        (MOORAGE, "body.json", '{"inputs": "I love', "invalid-payload"),
        (STOCK, "body.json", '["Hello"]', "invalid-payload"),
        (STOCK, "body.csv", "Hello\n", "invalid-payload"),
        (STOCK, "body.csv", "inputs\nHello\n", ""),
        (STOCK, "body.jsonl", '{"inputs": "a"}\n' * 2, "unsupported-content-type"),
        (MOORAGE, "body.jsonl", '{"inputs": "a"}\n' * 2, ""),
    ],
)
def test_files_as_bodies(tmp_path, model, server, name, content, expected):
    assert codes(model, server, payload=write(tmp_path, {name: content}) / name) == expected.split()


@pytest.mark.parametrize(("tokens", "expected"), [(200, []), (3000, ["request-timeout"])])
def test_a_long_answer_takes_more_than_a_minute(tmp_path, tokens, expected):
    model = sparse_llama(tmp_path, layers=32, hidden=4096, intermediate=11008, heads=32, kv_heads=8)
    body = asking(max_new_tokens=tokens)
    assert codes(model, MOORAGE, payload=body, instance="ml.g6.xlarge") == expected


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("what is this image?", {"missing-image-token"}),
        ("[INST] <image>\nWhat is shown in this image? [/INST]", {"wrong-prompt-format"}),
        ("USER: <image>\nWhat is this? ASSISTANT:", set()),
    ],
)
def test_llava_is_judged_by_its_name_when_out_of_reach(tmp_path, prompt, expected):
    found = faults(write(tmp_path, {"deploy.py": LLAVA.format(prompt)}) / "deploy.py")
    always = "dropped-keys ignored-setting invalid-variable out-of-memory gpu-too-old task-mismatch"
    assert set(found) == {*always.split(), *expected}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"dataframe_records": [{"text": "a"}], "params": {"top_k": 1}}, set()),
        ({"dataframe_records": [{"txt": "a"}]}, {"invalid-payload"}),
        ({"text": "a"}, {"invalid-payload"}),
        ({"inputs": {"text": "a"}, "parameters": {"top_k": 1}}, {"dropped-keys"}),
        ({"inputs": {"text": "a"}, "params": {"top_p": 1}}, {"dropped-keys"}),
    ],
)
def test_mlflow_bodies(tmp_path, body, expected):
    signature = {
        "inputs": json.dumps([{"type": "string", "name": "text", "required": True}]),
        "outputs": json.dumps([{"type": "string"}]),
        "params": json.dumps([{"type": "long", "name": "top_k", "default": 5}]),
    }
    flavors = {"python_function": {"loader_module": "mlflow.pyfunc.model"}}
    write(tmp_path, {"MLmodel": {"flavors": flavors, "signature": signature}})
    assert faults(tmp_path, payload=body).keys() - faults(tmp_path).keys() == expected


@pytest.mark.parametrize(
    ("task", "found"), [("image-text-to-text", True), ("text-generation", False)]
)
def test_mlflow_has_no_chat_task_for_pictures(tmp_path, task, found):
    script = f"""
        import mlflow, transformers
        mlflow.transformers.log_model(transformers.pipeline("{task}"), task="llm/v1/chat")
    """
    assert ("task-mismatch" in faults(write(tmp_path, {"log.py": script}) / "log.py")) == found


def test_the_catalog_has_the_parameters_that_the_server_takes():
    assert set(TextParameters.model_fields) == GENERATE_PARAMETERS | FOREIGN_PARAMETERS


def test_job_3_is_offered_a_gpu_that_holds_it_in_16_bits(tmp_path):
    found = faults(write(tmp_path, {"deploy.py": LLAVA.format("What?")}))
    assert "ml.g6e.xlarge (about $2.61 an hour) with torch_dtype" in found["out-of-memory"].fix
    assert found["gpu-too-old"].fix.startswith("Use ml.g6e.xlarge")


@pytest.mark.parametrize("serializer", ["DataSerializer", "JSONSerializer"])
def test_a_serializer_may_be_assigned_after_the_deployment(tmp_path, serializer):
    script = f"""
        from sagemaker.huggingface import HuggingFaceModel
        from sagemaker.serializers import {serializer}

        env = {{"HF_MODEL_ID": "models/hub/whisper", "HF_TASK": "automatic-speech-recognition"}}
        model = HuggingFaceModel(transformers_version="4.51", env=env)
        predictor = model.deploy(1, "ml.g5.xlarge")
        predictor.serializer = {serializer}()
        predictor.predict(data="a.flac")
    """
    found = faults(write(tmp_path, {"deploy.py": script}))
    assert ("invalid-payload" in found) == (serializer == "JSONSerializer")
