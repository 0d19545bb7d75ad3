"""How the rules are run."""

import moorage
from moorage.checks import rules
from support.headers import sparse_llama
from support.rules import TINY


def test_a_rule_that_raises_is_reported_and_the_others_still_run(tmp_path, monkeypatch):
    def broken(context):
        raise KeyError("odd")

    rules.all_rules()
    monkeypatch.setattr(rules, "_RULES", [broken, *rules._RULES])
    model = sparse_llama(tmp_path, **TINY, vocab_size=9)
    found = {finding.code: finding.message for finding in moorage.check(model).findings}
    assert found.keys() == {"weight-shape-mismatch", "rule-failed"}
    assert found["rule-failed"] == "The rule broken could not finish: KeyError: 'odd'"
