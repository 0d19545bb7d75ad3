"""A target from another package, through its entry point and the real command."""

import json

import pytest

from support.processes import command

TOY = ("--target", "toy")


@pytest.fixture
def env(install_plugin, tmp_path):
    variables = install_plugin("moorage.targets", "toy = toy_target:TARGET")
    return variables | {"TOY_PLATFORM": str(tmp_path / "platform")}


def output(env, *arguments):
    done = command(*arguments, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_model_is_packed_rehearsed_deployed_and_deleted(env, tiny_gguf, tmp_path):
    package = tmp_path / "package"
    output(env, "pack", tiny_gguf, *TOY, "-o", package)
    assert {path.name for path in package.iterdir()} == {
        "moorage.json",
        "requirements.txt",
        "tiny.gguf",
    }
    assert "xllamacpp==" in (package / "requirements.txt").read_text()

    # The manifest names the target.
    report = json.loads(output(env, "rehearse", package, "--json"))
    assert (report["server"], report["latency_limit"]) == ("the toy platform", 300)
    assert report["findings"] == []
    assert report["answer"][0]["generated_text"]

    deployed = json.loads(output(env, "deploy", package, *TOY, "--name", "chat", "-y", "--json"))
    assert (deployed["plan"], deployed["status"]["version"]) == (["Endpoint: chat"], "0001")
    assert output(env, "invoke", "chat", "Hi", *TOY).startswith("Hi")
    assert output(env, "logs", "chat", *TOY) == "Deployed version 0001\n"
    assert output(env, "delete", "chat", *TOY) == "Deleted the endpoint chat\n"
    assert "endpoint-not-found" in command("status", "chat", *TOY, env=env).stderr


def test_a_misspelt_name_is_answered_with_every_installed_target(env, tiny_gguf):
    done = command("check", tiny_gguf, "--target", "toi", env=env)
    assert done.returncode == 2
    assert "Did you mean 'toy'? Accepted: databricks, sagemaker, toy." in done.stderr
