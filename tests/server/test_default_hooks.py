"""The default predict_fn, given a pipeline that a script has built itself."""

import pytest
import transformers

from moorage.handlers import defaults
from support.running import refusal


class EchoPipeline(transformers.Pipeline):
    """Stands in for any pipeline, including those that only transformers 4 has."""

    _forward = _sanitize_parameters = postprocess = None

    def __init__(self, task):
        self.task = task

    def preprocess(self, inputs):
        return inputs

    def __call__(self, inputs, **parameters):
        return self.preprocess(inputs), parameters


@pytest.mark.parametrize(
    ("task", "parameters"),
    [
        ("translation", {"max_new_tokens": 3}),
        ("translation_en_to_de", {"max_new_tokens": 3}),
        ("ner", {"stride": 2}),
        ("text-to-speech", {}),
    ],
)
def test_a_top_level_key_is_a_parameter_if_the_task_takes_it(task, parameters):
    body = {"inputs": "Hi", "max_new_tokens": 3, "stride": 2}
    assert defaults.predict(body, EchoPipeline(task)) == ("Hi", parameters)


@pytest.mark.parametrize(
    ("task", "code"),
    [
        ("depth-estimation", "invalid-image"),
        ("document-question-answering", "invalid-image"),
        ("automatic-speech-recognition", "invalid-audio"),
    ],
)
def test_a_clients_string_is_never_opened_as_a_path(tmp_path, task, code):
    body = {"inputs": str(tmp_path / "absent.png")}
    assert refusal(defaults.predict, body, EchoPipeline(task)).code == code
