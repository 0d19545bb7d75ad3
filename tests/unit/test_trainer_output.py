"""An output folder of Trainer stands for one of its checkpoints, in every command."""

import shutil

import pytest
import torch
import transformers

import moorage
from moorage.artifact.model_files import ModelFiles
from moorage.artifact.reader import ModelReader
from support import tiny, tuning
from support.checking import faults, write
from support.running import plan_for

STEPS = (9, 80, 100)


@pytest.fixture
def chosen(caplog):
    """The checkpoint that checking and loading agree on, and the one line that says why."""
    caplog.set_level("INFO", "moorage")

    def choose(source):
        caplog.clear()
        reader = ModelReader()
        root = ModelFiles(reader.snapshot(str(source))).root
        assert f"{reader.model(str(source)).where()}/".endswith(root)
        lines = [line for line in caplog.messages if line.startswith("Using")]
        assert len(lines) == ("checkpoint-" in root)
        assert faults(source) == {}
        return root, "".join(lines)

    return choose


def test_the_latest_is_found_by_number(tiny_llama, tmp_path, chosen):
    root, line = chosen(write(tmp_path, tuning.trainer_output(tiny_llama, STEPS)))
    assert root == "checkpoint-100/"
    assert line.endswith("it is the latest, and none is named as the best")


@pytest.mark.parametrize("home", ["/content/drive/run", ".", "C:\\Users\\me\\run"])
def test_the_best_is_found_although_its_path_is_another_machines(
    tiny_llama, tmp_path, chosen, home
):
    files = tuning.trainer_output(tiny_llama, STEPS, best=80, home=home)
    state = "checkpoint-100/trainer_state.json"
    files[state] = files[state].replace(b"run/", b"run\\\\") if "\\" in home else files[state]
    root, line = chosen(write(tmp_path, files))
    assert (root, line.endswith("names it as the best")) == ("checkpoint-80/", True)


def test_a_best_that_is_gone_is_named(tiny_llama, tmp_path, chosen):
    root, line = chosen(write(tmp_path, tuning.trainer_output(tiny_llama, STEPS, best=50)))
    assert (root, "checkpoint-50, is not there" in line) == ("checkpoint-100/", True)


@pytest.mark.parametrize("name", ["model.safetensors", "trainer_state.json"])
@pytest.mark.parametrize("cut", [False, True], ids=["absent", "cut off"])
def test_a_half_written_checkpoint_is_passed_over(tiny_llama, tmp_path, chosen, name, cut):
    files = tuning.trainer_output(tiny_llama, STEPS)
    content = files.pop(f"checkpoint-100/{name}")
    files |= {f"checkpoint-100/{name}": content[:-9]} if cut else {}
    root, line = chosen(write(tmp_path, files))
    assert (root, "checkpoint-100 is incomplete" in line) == ("checkpoint-80/", True)


def test_without_any_state_the_shards_are_counted(tmp_path, chosen):
    saved = tiny.save(tmp_path / "saved", tiny.decoder(), max_shard_size="200KB")
    files = tuning.trainer_output(tiny.save(saved, tiny.tokenizer()), STEPS)
    lost = ("trainer_state", "checkpoint-100/model-00002")
    kept = {name: each for name, each in files.items() if not any(word in name for word in lost)}
    assert chosen(write(tmp_path / "run", kept))[0] == "checkpoint-80/"


def test_a_damaged_best_is_reported_and_not_replaced(tiny_llama, tmp_path):
    files = tuning.trainer_output(tiny_llama, STEPS, best=80)
    files["checkpoint-80/model.safetensors"] = files["checkpoint-80/model.safetensors"][:-9]
    assert "checkpoint-80" in faults(write(tmp_path, files))["truncated-weights"].location


def test_a_final_model_at_the_top_wins_but_a_config_alone_does_not(tiny_llama, tmp_path, chosen):
    write(tmp_path, tuning.trainer_output(tiny_llama, STEPS, best=80))
    shutil.copytree(tiny_llama, tmp_path, dirs_exist_ok=True)
    assert chosen(tmp_path) == ("", "")
    (tmp_path / "model.safetensors").unlink()
    assert chosen(tmp_path)[0] == "checkpoint-80/"


@pytest.mark.parametrize("wrapper", ["", "run/"])
def test_an_archive_means_the_same(tiny_llama, tmp_path, chosen, wrapper):
    write(tmp_path / "top" / wrapper, tuning.trainer_output(tiny_llama, STEPS, best=80))
    archive = shutil.make_archive(tmp_path / "output", "gztar", tmp_path / "top")
    assert chosen(archive)[0] == f"{wrapper}checkpoint-80/"


def test_a_package_holds_only_that_checkpoints_model(tiny_llama, tmp_path):
    run = write(tmp_path / "run", tuning.trainer_output(tiny_llama, STEPS, best=80))
    tiny.save(run / "checkpoint-80", tiny.decoder(seed=5))
    package = moorage.pack(run, target="databricks", output=tmp_path / "out").path / "data"
    assert {path.name for path in package.iterdir()} == {path.name for path in tiny_llama.iterdir()}
    packed, best = (each / "model.safetensors" for each in (package, run / "checkpoint-80"))
    assert packed.read_bytes() == best.read_bytes()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_real_run_is_read_as_a_model_and_as_an_adapter(tiny_llama, tmp_path):
    model = tiny.save_adapter(tmp_path / "start", tiny.decoder(), tiny_llama)
    rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(5, 15))]
    losses = iter([3.0, 1.0, 2.0])
    arguments = transformers.TrainingArguments(
        run := tmp_path / "run",
        max_steps=3,
        save_steps=1,
        eval_steps=1,
        eval_strategy="steps",
        metric_for_best_model="made_up_loss",
        use_cpu=True,
        disable_tqdm=True,
    )
    transformers.Trainer(
        model,
        arguments,
        train_dataset=rows,
        eval_dataset=rows,
        compute_metrics=lambda _: {"made_up_loss": next(losses)},
    ).train()
    for plan in plan_for(run), plan_for(tiny_llama, adapter={"sql": run}):
        assert plan.model.adapters[0].folder == run / "checkpoint-2"
    assert faults(run) == faults(tiny_llama, adapter={"sql": run}) == {}
