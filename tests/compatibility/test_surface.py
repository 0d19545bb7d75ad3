"""The public surface of every release is still there. It may grow, but not shrink or change."""

import json

import pytest
from compatibility import surface


def test_nothing_of_the_surface_is_gone_or_changed(release, generated):
    released = {file.stem: json.loads(file.read_text()) for file in release.glob("*.json")}
    current = surface.describe(generated, released["variables"], released["finding_codes"])
    assert released.keys() == current.keys()
    changes = [
        f"{part}: {change}"
        for part in released
        for change in surface.breaking_changes(released[part], current[part])
    ]
    assert not changes, "\n".join(changes)


RELEASED = {"run": ["command"], "run model": ["required"], "run --seed": ["default 0"]}


@pytest.mark.parametrize(
    "addition",
    [
        {"run --top-k": ["default None"]},
        {"run --seed": ["default 0", "variable SEED"]},
        {"run model": ["default None"]},
        {"tune": ["command"], "tune model": ["required"]},
    ],
)
def test_an_addition_passes(addition):
    assert surface.breaking_changes(RELEASED, RELEASED | addition) == []


@pytest.mark.parametrize(
    ("current", "reported"),
    [
        ({"run": ["command"], "run model": ["required"]}, "run --seed is gone"),
        (
            RELEASED | {"run --seed": ["default 1"]},
            "run --seed had 'default 0', and now has ['default 1']",
        ),
        (RELEASED | {"run --top-k": ["required"]}, "run --top-k has become required"),
    ],
)
def test_a_breaking_change_is_named(current, reported):
    assert surface.breaking_changes(RELEASED, current) == [reported]
