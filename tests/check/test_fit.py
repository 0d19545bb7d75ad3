import pytest

import moorage
from moorage.catalog.instances import INSTANCES
from moorage.planning.fit import Footprint, Load, cheapest_that_fits, memory_needed
from support.checking import faults, write
from support.headers import sparse_llama

TGI = "huggingface-pytorch-tgi-inference:2.7.0-tgi3.3.6-gpu-py311-cu124-ubuntu22.04"
VLLM = "vllm:0.27.1-gpu-py312-cu130-ubuntu22.04-sagemaker"
CPU_IMAGE = "huggingface-pytorch-inference:2.6.0-transformers4.51.3-cpu-py312-ubuntu22.04"
SEVEN_B = {"layers": 32, "hidden": 4096, "intermediate": 11008, "heads": 32, "kv_heads": 32}
ONE_B = {"layers": 16, "hidden": 2048, "intermediate": 8192, "heads": 32, "kv_heads": 8}
HANDLER = """
    import torch
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    def model_fn(model_dir):
        return AutoModelForCausalLM.from_pretrained(model_dir, {})
"""
NF4 = "quantization_config=BitsAndBytesConfig(load_in_4bit=True)"
PYFUNC = """
    import mlflow
    from llama_cpp import Llama

    class Granite(mlflow.pyfunc.PythonModel):
        def load_context(self, context):
            self.llm = Llama(model_path="models/{}.gguf", n_ctx=8192, n_threads={})

    mlflow.pyfunc.log_model("granite", python_model=Granite())
"""


@pytest.fixture
def llama(tmp_path):
    return sparse_llama(tmp_path, **SEVEN_B)


def notes(*paths, **options):
    return {f.code: f for f in moorage.check(*paths, **options).findings if f.severity == "note"}


def stock(instance, container="4.51", **env):
    return {"instance": instance, "container": container, "env": env}


def tgi(instance, **env):
    return stock(instance, TGI, HF_MODEL_ID="/opt/ml/model", **env)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({}, None),
        ({"instance": "ml.g5.xlarge"}, None),
        (stock("ml.g5.4xlarge"), "out-of-memory"),
        (stock("ml.g5.12xlarge"), "out-of-memory"),
        (stock("ml.g5.4xlarge", "5.5"), None),
        (stock("ml.g6e.xlarge"), None),
        ({"instance": "ml.g4dn.xlarge"}, "out-of-memory"),
        ({"instance": "ml.g4dn.xlarge", "quantize": "nf4"}, None),
        ({"instance": "ml.g4dn.12xlarge"}, None),
        ({"instance": "GPU_MEDIUM"}, None),
        ({"instance": "CPU"}, "out-of-memory"),
        (stock("ml.r5.2xlarge"), "too-many-workers"),
        (stock("ml.r5.2xlarge", SAGEMAKER_MODEL_SERVER_WORKERS="1"), None),
        (tgi("ml.g5.xlarge"), None),
        (tgi("ml.m5.4xlarge"), "no-gpu"),
        (tgi("ml.p3.8xlarge", HF_MODEL_QUANTIZE="awq"), "gpu-too-old"),
        (tgi("ml.g4dn.12xlarge", DTYPE="bfloat16"), "gpu-too-old"),
        (tgi("ml.g4dn.12xlarge"), None),
        ({"instance": "ml.p2.8xlarge"}, "gpu-too-old"),
        (stock("ml.g7e.2xlarge"), "gpu-too-new"),
        (stock("ml.g5.xlarge", VLLM), "driver-too-old"),
        (stock("ml.g6e.xlarge", CPU_IMAGE), "gpu-unused"),
        (stock("ml.c7g.16xlarge", SAGEMAKER_MODEL_SERVER_WORKERS="1"), "wrong-processor"),
        ({"instance": "ml.c7g.16xlarge"}, "wrong-processor"),
        ({"instance": "g5.xlarge"}, "unknown-instance"),
        ({"instance": "ml.g5.3xlarge"}, "unknown-instance"),
        ({"instance": "GPU_SMALL", "target": "sagemaker", "quantize": "nf4"}, "unknown-instance"),
        ({"instance": "ml.inf2.xlarge"}, None),
    ],
)
def test_a_7b_model_on_an_instance(llama, options, code):
    assert list(faults(llama, **options)) == ([code] if code else [])


def test_the_finding_shows_the_sum_and_the_ways_out(llama):
    found = faults(llama, **stock("ml.g5.4xlarge"))["out-of-memory"]
    assert "27.0 GB of weights in float32 + 2.1 GB of KV cache" in found.message
    assert "ml.g6e.xlarge (about $2.61 an hour)" in found.fix
    assert "torch_dtype=torch.bfloat16" in found.fix
    assert "13.5 GB" in notes(llama, instance="ml.g5.4xlarge")["memory-estimate"].message


@pytest.mark.parametrize(
    ("keywords", "options", "code", "found"),
    [
        ("", stock("ml.g5.4xlarge"), "out-of-memory", True),
        ("torch_dtype=torch.bfloat16", stock("ml.g5.4xlarge"), "out-of-memory", False),
        ("device_map='auto'", stock("ml.g5.12xlarge"), "out-of-memory", False),
        (NF4, stock("ml.g4dn.xlarge"), "out-of-memory", False),
        (NF4, stock("ml.g5.4xlarge", "4.28"), "out-of-memory", True),
        ("**options()", stock("ml.g5.4xlarge"), "out-of-memory", False),
        ("torch_dtype=torch.bfloat16", stock("ml.g4dn.xlarge"), "gpu-too-old", True),
        ("attn_implementation='flash_attention_2'", stock("ml.g4dn.xlarge"), "gpu-too-old", True),
        ("attn_implementation='flash_attention_2'", stock("ml.g5.xlarge"), "gpu-too-old", False),
        ("device_map='cuda'", stock("ml.r5.4xlarge"), "no-gpu", True),
        ("device_map='auto'", stock("ml.r5.4xlarge"), "no-gpu", False),
    ],
)
def test_the_handler_decides_the_load(llama, keywords, options, code, found):
    write(llama, {"code/inference.py": HANDLER.format(keywords)})
    assert (code in faults(llama, **options)) == found


def test_the_load_without_the_script_is_noted(llama):
    write(llama, {"code/inference.py": HANDLER.format(NF4)})
    assert "27.0 GB" in notes(llama, **stock("ml.g5.4xlarge"))["default-load-too-large"].message
    assert "default-load-too-large" not in notes(llama, **stock("ml.g6e.xlarge"))


@pytest.mark.parametrize(
    ("name", "threads", "codes"),
    [
        ("granite-3.1-3b-a800m-instruct-Q6_K", 8, {"too-many-workers", "too-many-threads"}),
        ("qwen2.5-0.5b-instruct-q4_0", 2, set()),
    ],
)
def test_databricks_loads_a_pyfunc_in_each_worker(tmp_path, name, threads, codes):
    write(tmp_path, {"log.py": PYFUNC.format(name, threads)})
    assert {c for c in faults(tmp_path / "log.py") if c.startswith("too-many")} == codes


@pytest.mark.parametrize(
    ("sizes", "env", "memory", "codes"),
    [
        (ONE_B | {"layers": 4}, {}, 6144, {"too-many-workers"}),
        (ONE_B | {"layers": 4}, {"MMS_DEFAULT_WORKERS_PER_MODEL": "1"}, 6144, set()),
        (ONE_B | {"layers": 4}, {"MMS_DEFAULT_WORKERS_PER_MODEL": "1"}, 6000, {"platform-limit"}),
        (SEVEN_B, {}, 6144, {"out-of-memory", "disk-full"}),
    ],
)
def test_serverless(tmp_path, sizes, env, memory, codes):
    script = f"""
        from sagemaker.huggingface import HuggingFaceModel
        from sagemaker.serverless import ServerlessInferenceConfig

        model = HuggingFaceModel(transformers_version="4.51", pytorch_version="2.6",
                                 py_version="py312", env={env})
        model.deploy(serverless_inference_config=ServerlessInferenceConfig({memory}))
    """
    write(tmp_path, {"deploy.py": script})
    assert set(faults(tmp_path / "deploy.py", sparse_llama(tmp_path / "m", **sizes))) == codes


@pytest.mark.parametrize("billions", [0.1, 3, 13, 70])
def test_nothing_cheaper_fits(billions):
    model, load = Footprint(int(billions * 1e9), "bfloat16"), Load()
    chosen = cheapest_that_fits(model, load, "sagemaker")
    fitting = [i for i in INSTANCES.values() if i.price and memory_needed(model, load, i).fits]
    assert chosen.price == min(instance.price for instance in fitting)


def test_an_engine_for_cpus_is_sized_against_the_ram_of_a_gpu_instance(llama):
    assert "out-of-memory" not in faults(llama, instance="ml.g5.xlarge")
    found = faults(llama, instance="ml.g5.xlarge", engine="openvino", dtype="float32")
    assert "of RAM" in found["out-of-memory"].message and "gpu-unused" in found
