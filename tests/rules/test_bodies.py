"""A request's body: its size, its type, its keys and its prompt."""

from support.rules import (
    SEVEN_B,
    STOCK,
    TGI,
    check,
    config,
    edit,
    env,
    examples,
    fails,
    handler,
    ignore,
    instance,
    llama,
    pair,
    path_option,
    payload,
    put,
    script,
    script_alone,
    update,
)

MESSAGES = [{"role": "user", "content": "Hi"}]
BERT = [
    config(model_type="bert", architectures=["BertForMaskedLM"]),
    put("vocab.txt", "[MASK]"),
    put("tokenizer_config.json", {}),
]
LLAVA = script_alone("""
    from sagemaker.huggingface import HuggingFaceModel

    hub = {"HF_MODEL_ID": "models/hub/llava-v1.6-vicuna-13b-hf", "HF_TASK": "image-to-text",
           "HF_MODEL_QUANTIZE": "true"}
    model = HuggingFaceModel(transformers_version="4.51", pytorch_version="2.6",
                             py_version="py312", env=hub)
    predictor = model.deploy(initial_instance_count=1, instance_type="ml.p2.xlarge")
    predictor.predict({"inputs": "http://127.0.0.1/a.png", "prompt": "USER: <image> ASSISTANT:"})
""")
LLAVA_FAULTS = (
    *("dropped-keys", "ignored-setting", "invalid-variable"),
    *("out-of-memory", "gpu-too-old", "task-mismatch"),
)
WHISPER = script_alone("""
    from sagemaker.huggingface import HuggingFaceModel
    from sagemaker.serializers import JSONSerializer

    env = {"HF_MODEL_ID": "models/hub/whisper", "HF_TASK": "automatic-speech-recognition"}
    predictor = HuggingFaceModel(transformers_version="4.51", env=env).deploy(1, "ml.g5.xlarge")
    predictor.serializer = JSONSerializer()
    predictor.predict(data="a.flac")
""")


def asking(**parameters):
    return payload({"inputs": "Hello", "parameters": parameters})


def body_file(name, content):
    return [put(f"../{name}", content), path_option("payload", f"../{name}")]


def sends(megabytes, deploy=""):
    return script(f"""
        from sagemaker.huggingface import HuggingFaceModel
        from sagemaker.serverless import ServerlessInferenceConfig

        predictor = HuggingFaceModel(transformers_version="4.51").deploy(1, {deploy})
        predictor.predict({{"inputs": "a" * {megabytes * 10**6}}})
    """)


SERVERLESS = "serverless_inference_config=ServerlessInferenceConfig()"
LARGER_LIMIT = env(MMS_MAX_REQUEST_SIZE="30000000")

test_transport = examples(
    pair("body-too-large", bad=sends(7), good=sends(6), says="Raise MMS_MAX_REQUEST_SIZE"),
    pair("body-too-large", bad=sends(5, SERVERLESS), good=sends(4, SERVERLESS), says="serverless"),
    fails("body-too-large", sends(7), LARGER_LIMIT, says="as botocore declares it"),
    fails("body-too-large", sends(17), {"target": "databricks"}, says="Databricks takes 16.8 MB"),
    pair("body-too-large", payload({"inputs": "a" * 2_000_001}), bad=TGI, says="PAYLOAD_LIMIT"),
    pair("unsupported-content-type", body_file("b.jsonl", '{"inputs": "a"}\n' * 2), bad=STOCK),
    fails("unsupported-content-type", body_file("b.csv", "a"), TGI, says="only application/json"),
    fails("unsupported-content-type", body_file("b.pdf", "a"), says="write an input_fn"),
    fails("invalid-payload", body_file("b.json", '{"inputs": "I love'), says="not valid JSON"),
    pair(
        "invalid-payload",
        STOCK,
        bad=body_file("b.csv", "Hello\n"),
        good=body_file("b.csv", "inputs\nHello\n"),
    ),
    pair("invalid-payload", WHISPER, good=edit("JSONSerializer", "DataSerializer")),
)

test_shape = examples(
    fails("invalid-payload", STOCK, body_file("b.json", '["Hello"]')),
    pair(
        "invalid-payload",
        STOCK,
        payload({"text1": "Hello"}),
        good=handler("def predict_fn(data, model):\n    return data['text1']\n"),
    ),
    pair(
        "invalid-payload",
        STOCK,
        bad=payload({"inputs": {"text": "Hello"}}),
        good=payload({"inputs": MESSAGES}),
    ),
    pair("invalid-payload", payload({"messages": MESSAGES}), bad=STOCK),
    pair(
        "invalid-payload",
        STOCK,
        bad=asking(do_sample=True, temperature=0),
        good=asking(do_sample=True, temperature=0.7, penalty_alpha=0.5),
    ),
    pair("invalid-payload", TGI, bad=asking(top_p=1.0), good=asking(top_p=0.9, stop=["."])),
    fails("invalid-payload", TGI, asking(stop=[*"abcde"]), says="MAX_STOP_SEQUENCES"),
    fails("invalid-payload", TGI, payload({"inputs": ["a", "b"]})),
    pair("dropped-keys", payload({"inputs": "Hello", "max_new_tokens": 2}), bad=STOCK),
    pair("unknown-parameter", asking(stop=["."]), bad=STOCK, says="Leave it out."),
    fails("unknown-parameter", asking(temprature=1), says="Write 'temperature'"),
    fails("unknown-parameter", TGI, asking(num_beams=2), says="ignored without an error"),
)

test_prompts = examples(
    pair(
        "invalid-payload",
        BERT,
        bad=payload({"inputs": "a <mask>"}),
        good=payload({"inputs": "a [MASK]"}),
    ),
    pair(
        "invalid-payload",
        BERT,
        payload({"inputs": "a <mask>"}),
        bad=update("tokenizer_config.json", mask_token="[MASK]"),
        good=update("tokenizer_config.json", mask_token="<mask>"),
    ),
    pair(
        "context-exceeded", TGI, bad=asking(max_new_tokens=4096), good=asking(max_new_tokens=4000)
    ),
    fails("context-exceeded", payload({"inputs": "a " * 5000}), says="Shorten or truncate it."),
    pair(
        "request-timeout",
        llama(**SEVEN_B),
        instance("ml.g6.xlarge"),
        bad=asking(max_new_tokens=3000),
        good=asking(max_new_tokens=200),
    ),
    pair("missing-image-token", LLAVA, ignore(*LLAVA_FAULTS), bad=edit("<image>", "")),
    pair(
        "wrong-prompt-format",
        LLAVA,
        ignore(*LLAVA_FAULTS),
        bad=edit("USER: <image> ASSISTANT:", "[INST] <image> [/INST]"),
    ),
)


def test_llava_is_judged_by_its_name_and_offered_a_gpu_that_holds_it_in_16_bits(tmp_path):
    found = {each.code: each for each in check(tmp_path, LLAVA) if each.severity != "note"}
    assert found.keys() == set(LLAVA_FAULTS)
    assert "ml.g6e.xlarge (about $2.61 an hour) with torch_dtype" in found["out-of-memory"].fix
    assert found["gpu-too-old"].fix.startswith("Use ml.g6e.xlarge")
