"""`moorage.explain` on logs as people paste and export them."""

import gzip
import json

import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st

import moorage

LINE = "ModuleNotFoundError: No module named 'peft'"


def codes(log):
    return [finding.code for finding in moorage.explain(log).findings]


@pytest.mark.parametrize(
    "log",
    [
        json.dumps({"events": [{"timestamp": 1, "message": LINE}]}),
        f'timestamp,message\n1700000000000,"{LINE}"',
        repr(json.dumps({"message": f"failed:\n{LINE}"}).replace("'", "\\u0027")),
        LINE.replace("module ", "module\n  ").replace("'", "\u2019"),
        LINE.replace("named", "na\nmed"),
        LINE.replace("No ", "\x1b[31mNo#033[0m "),
        LINE.encode("utf-16"),
        LINE.encode("utf-8-sig"),
        gzip.compress(LINE.encode(), mtime=0)[:-4],
        pytest.param(f"{'x ' * 65520}{LINE} {'y' * 300_000}", id="endless"),
    ],
)
def test_forms_of_a_log(log):
    (finding,) = moorage.explain(log).findings
    assert finding.code == "missing-library"
    assert "`peft`" in finding.fix


def test_the_cause_comes_first_and_repeats_are_folded():
    log = "ok\n" * 90_000 + "Worker died.\n" + f"{LINE}\n" * 3
    cause, wrapper = moorage.explain(log).findings
    assert cause.location == "log:90002"
    assert f'(3 times): "{LINE}"' in cause.message
    assert wrapper.severity == "note" and "misleads" in wrapper.message


@pytest.mark.parametrize(
    ("log", "code"),
    [
        ("[ERROR] Worker (pid:7) was sent code 132!", "illegal-instruction"),
        ("error[missing-shard]: CUDA out of memory", "missing-shard"),
        ("KeyError: 'mistral'", "unknown-architecture"),
        ('"message": "\\u0027gptj\\u0027"', "unknown-architecture"),
        ("PredictionException: \u2018llama\u2019 : 400", "unknown-architecture"),
        ("KeyError: 'label'", "not-recognised"),
        ('File "/opt/ml/model/code/inference.py", line 3\nKeyError: 0', "hook-failed"),
        (
            'File "/p/peft/a.py"\nFile "/p/torch/nn/modules/module.py"\nOddError: a',
            "adapter-mismatch",
        ),
        ('File "/p/peft/a.py"\nFile "/p/numpy/b.py"\nOddError: a', "not-recognised"),
        ("The attention mask is not set\nOddError: new", "not-recognised"),
        ('    raise OSError("CUDA out of memory")', "not-recognised"),
        ('[INFO] Booting worker with pid: 7\n"GET /ping HTTP/1.1" 200', "not-recognised"),
    ],
)
def test_first_finding(log, code):
    assert codes(log)[0] == code


def test_the_last_exception_is_shown_without_secrets():
    (note,) = moorage.explain(f"OddError: old\nOddError: new hf_{'A1' * 17}").findings
    assert note.message.endswith('"OddError: new [redacted]"')


def test_an_unknown_model_error_is_shown_with_its_body():
    body = json.dumps({"code": 400, "type": "Odd", "message": "the quay is closed"}, indent=2)
    log = f'ModelError: An error occurred from primary with message "{body}\n". See the logs.'
    assert "the quay is closed" in moorage.explain(log).findings[0].message


@pytest.mark.parametrize(
    ("log", "fix"),
    [
        ("jinja2.exceptions.TemplateError: Conversation roles must alternate", "alternation"),
        ("Incompatible input types for column age.", "names and types"),
        ("ValueError: numpy.dtype size changed, may indicate binary incompatibility", "numpy<2"),
        ("ModuleNotFoundError: No module named 'sagemaker.huggingface'", "sagemaker<3"),
        ("ImportError: libGL.so.1: cannot open shared object file: No such file", "headless"),
        ("The following `model_kwargs` are not used by the model: ['token_type_ids']", "tokenizer"),
    ],
)
def test_a_well_known_message_gets_one_finding_with_its_own_fix(log, fix):
    (finding,) = moorage.explain(log).findings
    assert (finding.severity, fix in finding.fix) == ("error", True)


def test_a_real_error_of_safetensors():
    with pytest.raises(safetensors.SafetensorError) as raised:
        safetensors.deserialize(b"version https://git-lfs.github.com/spec/v1")
    assert codes(raised.value) == ["lfs-pointer"]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.sampled_from([b"", b"\x1f\x8b", b"\xff\xfe"]), st.binary())
def test_any_bytes_get_a_finding(start, rest):
    assert codes(start + rest)


def test_a_raise_statement_is_not_the_error_that_it_raises():
    assert codes("    raise ImportError(message)\nOddError: new") == ["not-recognised"]
