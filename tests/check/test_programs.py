"""Reading scripts, notebooks and requirements without running them."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.checks.programs.deployment import deployment_of
from moorage.checks.programs.reading import read_program
from moorage.checks.requirements import implied_requirement, read_requirements
from moorage.core.findings import MoorageError
from support.checking import faults
from support.programs import GGUF_NOTEBOOK, HANDLER, SUMMARISER, TRANSFORMERS_NOTEBOOK


def test_a_deployment_is_followed_through_names():
    script = b"""
import json
from sagemaker.huggingface import HuggingFaceModel as M
hub = {"HF_TASK": "fill-mask"}
hub.update(SM_NUM_GPUS=json.dumps(2 * 2))
size = 4
predictor = M(env=hub, transformers_version="4.28").deploy(1, f"ml.g5.{size}xlarge")
predictor.predict({"inputs": "a"})
"""
    found = deployment_of([read_program(script, "deploy.py", None)])
    assert (found.instance, found.container) == ("ml.g5.4xlarge", "4.28")
    assert found.env == {"HF_TASK": "fill-mask", "SM_NUM_GPUS": "4"}
    assert [json.dumps(each.body) for each in found.payloads] == ['{"inputs": "a"}']


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from((HANDLER + SUMMARISER + GGUF_NOTEBOOK).splitlines())))
def test_any_mix_of_lines_is_read_or_refused(lines):
    try:
        deployment_of([read_program("\n".join(lines).encode(), "a.py", None)])
    except MoorageError as error:
        assert error.finding.code == "script-syntax"


@pytest.mark.parametrize(("more", "names"), [("", ["acme/tiny"]), ("allow_patterns='*.py', ", [])])
def test_a_whole_logged_repository_is_the_model(more, names):
    script = TRANSFORMERS_NOTEBOOK.replace("repo_id=", f"{more}repo_id=").encode()
    assert deployment_of([read_program(script, "log.py", None)]).model_names == names


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.binary() | st.text("a1=<@;[]#\\/ \n-.whl").map(str.encode))
def test_any_bytes_can_be_read(content):
    for line in read_requirements(content, "r.txt").lines:
        implied_requirement(line)
        assert line.text


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("examples/*/code/*.py")))
def test_the_examples_are_clean(path):
    assert faults(path) == {}
