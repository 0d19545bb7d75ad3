"""Every log rule, on logs that show its problem and on similar logs that do not.

The logs are of two kinds. `provoke.py` makes the installed libraries fail for real. Those in
`written/` are from programs that cannot run here: the platforms, CUDA, and older releases. Each
log lists the `codes` that it must give, and may be a `near_miss_of` other codes.
"""

import io
import itertools
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import moorage
from moorage.checks.logs.explain import scan_log
from moorage.checks.logs.rules import log_rules

HERE = Path(__file__).parent
WRITTEN = {
    name: log
    for path in sorted(HERE.glob("written/*.toml"))
    for name, log in tomllib.loads(path.read_text("utf-8")).items()
}


@pytest.fixture(scope="module")
def provoked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("provoked")
    subprocess.run(
        [sys.executable, HERE / "provoke.py", folder / "model", folder / "logs.json"],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(HERE.parent)},
        stdin=subprocess.DEVNULL,
        check=True,
    )
    return json.loads((folder / "logs.json").read_text())


@pytest.fixture(scope="module")
def logs(provoked):
    return [*WRITTEN.values(), *provoked.values()]


def codes(log):
    return [finding.code for finding in moorage.explain(log["text"].encode()).findings]


@pytest.mark.parametrize("name", WRITTEN)
def test_a_written_log_gives_its_codes(name):
    assert codes(WRITTEN[name]) == WRITTEN[name]["codes"]


def test_each_provoked_log_gives_its_codes(provoked):
    wrong = [
        f"{name} gave {found}, not {log['codes']}:\n{log['text']}"
        for name, log in provoked.items()
        if (found := codes(log)) != log["codes"]
    ]
    assert not wrong, "\n".join(wrong)


def test_every_rule_is_reached_by_a_log(logs):
    scanned = (scan_log(io.BytesIO(log["text"].encode())) for log in logs)
    reached = {found.rule for scanner in scanned for found in scanner.occurrences.values()}
    unreached = [
        (rule.code, [pattern.message for pattern in rule.patterns[:1]])
        for rule in log_rules()
        if rule not in reached
    ]
    assert unreached == []


def test_every_code_has_a_near_miss(logs):
    near_misses = [(code, log) for log in logs for code in log.get("near_miss_of", ())]
    assert [code for code, log in near_misses if code in codes(log)] == []
    assert {code for code, _ in near_misses} == {rule.code for rule in log_rules()}


def test_the_rules_of_a_code_stand_together():
    runs = [code for code, _ in itertools.groupby(rule.code for rule in log_rules())]
    assert len(set(runs)) == len(runs)
