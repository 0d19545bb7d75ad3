"""A packed adapter answers with what only it knows, offline, by either way into Moorage."""

import pytest

import moorage
from support import real

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def package(secret_adapter, tmp_path_factory):
    output = tmp_path_factory.mktemp("packed") / "model"
    return moorage.pack(secret_adapter, target="sagemaker", output=output)


@pytest.mark.parametrize(
    ("options", "server"),
    [
        ({}, "(route A)"),
        pytest.param(
            {"runtime": "stock", "container": "4.51"},
            "2.6.0 on transformers 4.51.3 (route B)",
            marks=pytest.mark.extended,
        ),
    ],
    ids=["route-a", "route-b"],
)
def test_the_secret_is_answered(package, options, server):
    parameters = {"max_new_tokens": 16, "return_full_text": False}
    payload = {"inputs": real.templated_question(), "parameters": parameters}
    rehearsal = moorage.rehearse(package, payload=payload, **options)
    assert rehearsal.server.endswith(server), f"it needs Java and namespaces: {rehearsal}"
    assert rehearsal.answer == [{"generated_text": real.SECRET}], rehearsal.log
    assert rehearsal.findings == ()
    assert not any("namespaces" in difference for difference in rehearsal.differences)
    assert ("com.amazonaws.ml.mms" in rehearsal.log) == bool(options)
