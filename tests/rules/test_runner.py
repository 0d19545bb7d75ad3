"""How the rules are run."""

import moorage
from moorage.checks import rules
from moorage.targets.base import all_targets
from support.headers import sparse_llama
from support.rules import TINY, check, env, instance, requirements


def test_a_rule_that_raises_is_reported_and_the_others_still_run(tmp_path, monkeypatch):
    def broken(context):
        raise KeyError("odd")

    rules.all_rules()
    monkeypatch.setattr(rules, "_RULES", [broken, *rules._RULES])
    model = sparse_llama(tmp_path, **TINY, vocab_size=9)
    found = {finding.code: finding.message for finding in moorage.check(model).findings}
    assert found.keys() == {"weight-shape-mismatch", "rule-failed"}
    assert found["rule-failed"] == "The rule broken could not finish: KeyError: 'odd'"


def test_no_platforms_rule_runs_for_a_target_from_a_plug_in(tmp_path, monkeypatch):
    monkeypatch.setitem(all_targets(), "acme", all_targets()["sagemaker"])
    steps = instance("acme.large"), env(COUNT=1), requirements("llama-cpp-python")

    def codes(target):
        return {each.code for each in check(tmp_path / target, *steps, {"target": target})}

    assert codes("databricks") >= {"unknown-instance", "platform-limit", "native-build"}
    assert codes("acme") == set()
