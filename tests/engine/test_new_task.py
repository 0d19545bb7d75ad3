"""A task is added by declaring it in `catalog/tasks.py`, and nowhere else."""

import ast
import asyncio
from pathlib import Path

import pytest
import torch
import transformers

import moorage
from moorage.catalog.tasks import TASKS, ConfigMatch, Task
from moorage.tables.inference import process_row
from moorage.tables.job import BatchJob, InputRow
from support import tiny
from support.running import client_for, engine_for, invoke

NEXT_SENTENCE = Task(
    "next-sentence-prediction",
    ("AutoModelForNextSentencePrediction",),
    inferred_from=(ConfigMatch("ForNextSentencePrediction$"),),
    input_keys=("first", "second"),
    example='{"first": "It rained.", "second": "We stayed in."}',
    warm_up={"first": "Hello", "second": "world"},
    parameters=("cutoff",),
    parameter_types={"cutoff": float},
    scored=True,
    pipeline_class=f"{__name__}:NextSentencePipeline",
)
PAIR = {"first": "It rained.", "second": "We stayed in."}


class NextSentencePipeline:
    def __init__(self, model, processors, context):
        self.model, self.tokenizer = model, processors.tokenizer

    def __call__(self, pairs, *, batch_size, cutoff=0.0):
        scores = [score_of(self.model, self.tokenizer, pair) for pair in pairs]
        return [{"label": "next" if s > cutoff else "other", "score": s} for s in scores]


def score_of(model, tokenizer, pair):
    inputs = tokenizer(pair["first"], pair["second"], return_tensors="pt").to(model.device)
    return model(**inputs).logits.softmax(-1)[0, 0].item()


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    config = transformers.BertConfig(**tiny.SHAPE)
    return transformers.BertForNextSentencePrediction(config).eval()


@pytest.fixture(scope="module")
def engine(model, tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("next-sentence"), model, tiny.tokenizer())
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TASKS, NEXT_SENTENCE.name, NEXT_SENTENCE)
        with engine_for(folder) as engine:
            yield engine


@pytest.fixture(scope="module")
def client(engine):
    with client_for(engine) as client:
        yield client


def test_it_is_inferred_loaded_and_answered(client, model):
    score = pytest.approx(score_of(model, tiny.tokenizer(), PAIR), abs=1e-4)
    assert client.get("/v1/models").json()["data"][0]["task"] == NEXT_SENTENCE.name
    assert invoke(client, PAIR) == {"label": "next", "score": score}
    assert invoke(client, [PAIR], cutoff=1) == [{"label": "other", "score": score}]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"inputs": "It rained."}, NEXT_SENTENCE.example),
        ({"inputs": PAIR, "parameters": {"cutof": 1}}, "Did you mean 'cutoff'"),
        ({"inputs": PAIR, "parameters": {"cutoff": "high"}}, "'parameters.cutoff' cannot be"),
        ({"inputs": PAIR | {"second": "word " * 3000}}, "the context holds 2048"),
    ],
)
def test_its_inputs_and_parameters_are_checked(client, body, named):
    response = client.post("/invocations", json=body)
    assert response.status_code == 400
    assert named in response.json()["message"]


def test_a_tables_row_gets_a_label_and_a_score(engine, model):
    job = BatchJob("{first}", parameters={"second": "{second}"})
    result = asyncio.run(process_row(engine, job, InputRow(1, PAIR)))
    score = pytest.approx(score_of(model, tiny.tokenizer(), PAIR), abs=1e-4)
    assert result.cells(job.added_columns(NEXT_SENTENCE)) == ["next", "stop", None, score]


def test_no_other_module_compares_a_tasks_name():
    root, found = Path(moorage.__file__).parent, set()
    for path in root.rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        for comparison in (node for node in nodes if isinstance(node, ast.Compare)):
            operands = [comparison.left, *comparison.comparators]
            values = [each for operand in operands for each in getattr(operand, "elts", [operand])]
            if any(isinstance(each, ast.Constant) and each.value in TASKS for each in values):
                found.add(path.relative_to(root).as_posix())
    # Two rules there describe what the stock toolkit and MLflow do with a task of that name.
    assert found == {"catalog/tasks.py", "checks/rules/task_choice.py"}
