"""Every code has a page."""

import re
from string import Formatter

from moorage.checks.registry import all_problems, by_code, find_problem


def fields(text):
    return [name for _, name, _, _ in Formatter().parse(text) if name]


def test_every_code_is_kebab_case_and_has_a_cause_and_a_fix():
    for code, problem in by_code().items():
        assert re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", code)
        assert problem.about or not fields(problem.message), f"{code} needs an `about`"
        assert problem.remedy or not fields(problem.fix), f"{code} needs a `remedy`"
        assert problem.general_cause and problem.general_fix, code


def test_wordings_of_one_code_share_a_category():
    pages = by_code()
    assert [
        each.code for each in all_problems() if each.category != pages[each.code].category
    ] == []


def test_the_quick_look_up_finds_the_same_wording():
    assert {code: find_problem(code) for code in by_code()} == by_code()
