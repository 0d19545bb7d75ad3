"""Environment variables, endpoint settings and the task."""

from support.rules import (
    STOCK,
    TGI,
    check,
    config,
    container,
    edit,
    env,
    examples,
    fails,
    handler,
    ignore,
    instance,
    pair,
    script,
    script_alone,
)

BUILDER = script("""
    from sagemaker.serve import ModelBuilder, ModelServer
    builder = ModelBuilder(
        model="acme/tiny", model_server=ModelServer.TGI, env_vars={"SM_NUM_GPUS": "1"}
    )
    builder.deploy(instance_type="ml.g5.xlarge")
""")
FROM_S3 = script("""
    from sagemaker.huggingface import HuggingFaceModel
    HuggingFaceModel(model_data="s3://bucket/model.tar.gz", env={"HF_MODEL_ID": "org/model"})
""")
LOGS_CHAT = script_alone("""
    import mlflow, transformers
    mlflow.transformers.log_model(transformers.pipeline("text-generation"), task="llm/v1/chat")
""")


def architecture(name):
    return [config(architectures=[name]), ignore("missing-tokenizer")]


test_variables = examples(
    pair(
        "invalid-variable",
        bad=env(HF_MODEL_QUANTIZE="true"),
        good=env(HF_MODEL_QUANTIZE="bitsandbytes"),
    ),
    fails("invalid-variable", STOCK, env(HF_TRUST_REMOTE_CODE="maybe")),
    fails("invalid-variable", env(SM_NUM_GPUS="two"), says="a whole number"),
    pair(
        "multi-model-unsupported",
        bad=env(SAGEMAKER_MULTI_MODEL="true"),
        good=env(SAGEMAKER_MULTI_MODEL="false"),
    ),
    pair("ignored-setting", env(HF_MODEL_QUANTIZE="bitsandbytes"), bad=STOCK, says="in a model_fn"),
    pair("ignored-setting", env(MAX_BATCH_PREFILL_TOKENS="1"), good=TGI),
    pair(
        "misspelt-variable",
        STOCK,
        bad=env(HF_TAKS="x", HF_MODELID="x"),
        good=env(HF_TASK="text-generation", MY_OWN="1", SAGEMAKER_PROGRAM=""),
    ),
    pair("platform-limit", TGI, bad=env(SM_NUM_GPUS=1), good=env(SM_NUM_GPUS="1")),
    pair("platform-limit", STOCK, bad=env(LONG="x" * 1025), good=env(LONG="x" * 1024)),
    pair("platform-limit", env(**{f"V{n}": "1" for n in range(31)}), bad={"target": "databricks"}),
    fails("platform-limit", env(**{"MY-OWN": "1"}), says="letters, digits"),
    fails("platform-limit", env(**{f"V{n}": "x" * 1000 for n in range(33)}), says="32 KB"),
    pair(
        "placeholder-token",
        TGI,
        bad=env(HUGGING_FACE_HUB_TOKEN="<REPLACE WITH YOUR TOKEN>"),
        good=env(HUGGING_FACE_HUB_TOKEN="hf_" + "a1" * 17),
    ),
    pair(
        "conflicting-token-limits",
        TGI,
        env(MAX_TOTAL_TOKENS="2048"),
        bad=env(MAX_INPUT_LENGTH="2048"),
        good=env(MAX_INPUT_LENGTH="2047"),
    ),
    pair(
        "conflicting-token-limits",
        bad=env(MAX_TOTAL_TOKENS="8192"),
        good=env(MAX_TOTAL_TOKENS="4096"),
    ),
    pair(
        "missing-variable",
        container("tgi:3.3.6"),
        env(SM_NUM_GPUS="1"),
        good=env(HF_MODEL_ID="/opt/ml/model"),
    ),
    pair("model-data-unused", FROM_S3, good=edit("org/model", "/opt/ml/model")),
    pair(
        "model-data-unused",
        BUILDER,
        bad=edit("env_vars", "s3_model_data_url='s3://a/b/', env_vars"),
        says="Set HF_MODEL_ID=/opt/ml/model.",
    ),
    pair(
        "gpu-count",
        TGI,
        instance("ml.g5.xlarge"),
        bad=env(SM_NUM_GPUS="4"),
        good=env(SM_NUM_GPUS="1"),
    ),
    fails("gpu-count", TGI, instance("ml.g5.12xlarge"), env(NUM_SHARD="3"), says="attention heads"),
    pair("gpu-count", BUILDER, bad=edit('"1"', '"4"')),
    pair(
        "script-not-run",
        handler("def predict_fn(data, model):\n    return 1\n"),
        bad=TGI,
        good=STOCK,
    ),
)

test_tasks = examples(
    pair(
        "unknown-task",
        STOCK,
        bad=env(HF_TASK="text-generaton"),
        good=env(HF_TASK="text-generation"),
    ),
    fails("unknown-task", env(HF_TASK="text-generaton")),
    pair("unknown-task", env(HF_TASK="sentence-similarity"), bad=STOCK, says="feature-extraction"),
    pair(
        "task-mismatch",
        bad=[STOCK, env(HF_TASK="text-classification")],
        good=env(HF_TASK="feature-extraction"),
    ),
    pair(
        "task-mismatch",
        STOCK,
        bad=architecture("WhisperForConditionalGeneration"),
        good=architecture("T5ForConditionalGeneration"),
    ),
    pair("task-mismatch", LOGS_CHAT, bad=edit("text-generation", "image-text-to-text")),
    pair("task-not-inferred", architecture("LlamaModel"), bad=STOCK),
    fails("task-not-inferred", architecture("LlamaForJuggling")),
)


def test_a_secret_is_never_shown(tmp_path):
    found = check(tmp_path, env(HF_TOKEN="your-secret" * 100))
    assert {each.code for each in found} == {"placeholder-token", "platform-limit"}
    assert "secret" not in str(found)
