"""Today's public surface must be a compatible superset of every release's. `surface.py` says how to record one."""

import json

import pytest

import surface

RECORDS = {path.stem: json.loads(path.read_text()) for path in sorted(surface.RELEASES.glob("*.json"))}
# Defaults that gave wrong results, and the values that correct them. docs/server.md tells users of each.
CORRECTED_DEFAULTS = {
    "stream_options.continuous_usage_stats": "False",  # clients add the chunks up, and so miscounted
    "response_format.json_schema.strict": "False",  # schemas that OpenAI takes were refused
}
for route in "completions", "chat/completions":
    for field, default in CORRECTED_DEFAULTS.items():
        RECORDS["0.1.0"]["http"][f"POST /v1/{route} body.{field}"]["default"] = default


@pytest.mark.parametrize("section", surface.SECTIONS)
def test_nothing_that_was_released_has_broken(section):
    assert RECORDS["0.1.0"][section]
    current = json.loads(json.dumps(surface.SECTIONS[section]()))
    problems = [
        f"since {version}, {line}"
        for version, record in RECORDS.items()
        for line in surface.breaks(record.get(section, {}), current)
    ]
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)


def test_every_recorded_section_is_still_checked():
    assert {section for record in RECORDS.values() for section in record} <= surface.SECTIONS.keys()


def signature_breaks(released, current):
    old, new = ({"f": {"parameters": surface.parameters(each, skip_self=False)}} for each in (released, current))
    return [line.removeprefix("f: ") for line in surface.breaks(old, new)]


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        (lambda a, b=1, *, c=2, **rest: 0, []),
        (lambda a=0, b=1, c=2, d=3, *, e=4, **others: 0, []),
        (lambda x, b=1, *, c=2, **rest: 0, ["the parameter a is gone", "the new parameter x is required"]),
        (lambda a, d=0, b=1, *, c=2, **rest: 0, ["the parameter b moved from place 2 to 3"]),
        (lambda a, *, b=1, c=2, **rest: 0, ["the parameter b can no longer be given by position"]),
        (lambda a, b, *, c=2, **rest: 0, ["the parameter b is now required"]),
        (lambda a, b=1, *, c=3, **rest: 0, ["the default of c was 2, and is 3"]),
        (lambda a, b=1, *, c=2, d, **rest: 0, ["the new parameter d is required"]),
        (lambda a, b=1, *, c=2: 0, ["no longer takes **kwargs"]),
    ],
)
def test_a_changed_signature_is_noticed(current, expected):
    assert signature_breaks(lambda a, b=1, *, c=2, **rest: 0, current) == expected


@pytest.mark.parametrize(
    ("released", "current", "expected"),
    [
        ({"choices": ["a"], "required": ["x"]}, {"choices": ["b", "a"], "required": [], "default": "1"}, None),
        ({"choices": ["a", "b"]}, {"choices": ["a"]}, "choices no longer has b"),
        ({"bases": ["ValueError"]}, {}, "bases no longer has ValueError"),
        ({"required": []}, {"required": ["x"]}, "now requires x"),
        ({"default": "32"}, {"default": "16"}, "default was 32, and is 16"),
        ({"default": "32"}, {}, "default was 32, and is gone"),
        ({"labels": ["a"]}, {"labels": ["a", "b"]}, "labels was ['a'], and is ['a', 'b']"),
        ({"parameters": []}, {}, "is no longer callable"),
        ({}, {"parameters": []}, "was an attribute, and is a method"),
    ],
)
def test_a_changed_fact_is_noticed(released, current, expected):
    assert surface.breaks({"x": released}, {"x": current, "y": {}}) == ([f"x: {expected}"] if expected else [])


def union_of_objects(*required_fields):
    forms = [{"type": "object", "properties": {}, "required": fields} for fields in required_fields]
    entries = {}
    surface.request_fields("x", {"anyOf": forms}, {}, entries)
    return entries


def test_a_union_may_gain_a_form_but_its_old_form_may_not_require_more():
    released = union_of_objects(["a"])
    assert surface.breaks(released, union_of_objects(["a"], ["b"])) == []
    assert surface.breaks(released, union_of_objects(["a", "c"], ["b"])) == ["x: now requires c"]


def test_damage_to_the_real_package_is_noticed(monkeypatch):
    from spec_exec import LLM, modes

    before = surface.python_names()
    monkeypatch.setattr(modes, "__all__", [name for name in modes.__all__ if name != "Drafts"])
    monkeypatch.setattr(modes.HostDrafter, "__abstractmethods__", modes.HostDrafter.__abstractmethods__ | {"reset"})
    monkeypatch.delattr(LLM, "chat")
    assert surface.breaks(before, surface.python_names()) == [
        "spec_exec.llmapi.LLM.chat: is gone",
        "spec_exec.modes.Drafts: is gone",
        "spec_exec.modes.HostDrafter: now requires reset",
    ]
