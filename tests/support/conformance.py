"""The trained drafters in tests/data, with the drafts that their reference implementations made."""

import json
from typing import NamedTuple

import pytest
from safetensors.torch import load_file, save_file

from tiny_models import DATA, copy_model

NEAR_TIE = 1e-3
MTP = DATA / "mtp-deepseek-v3"
TRACES = {
    f"{path.parent.name}{path.stem.removeprefix('expected')}": json.loads(path.read_text())
    for path in sorted(DATA.glob("*/expected*.json"))
}


class Pair(NamedTuple):
    target: object
    speculation: dict


def pair(name, **options):
    """A trace's target and `speculative_config`. The mode is left for routing to find."""
    trace = TRACES[name]
    draft = {} if trace["target"] == trace["drafter"] else {"speculative_model": DATA / trace["drafter"]}
    return Pair(DATA / trace["target"], draft | {"max_draft_len": trace["num_draft_tokens"]} | options)


def tree(name, depth, branching, **options):
    return pair(name, max_draft_len=depth, use_dynamic_tree=True, dynamic_tree_max_topK=branching, **options)


def assert_same_rounds(cases, outputs, drafts, confidences):
    """`drafts` and `confidences` are by (request id, anchor)."""
    for case, output in zip(cases, outputs, strict=True):
        for expected in case["rounds"]:
            key = output.request_id, expected["anchor"]
            matches = drafts[key][: len(expected["draft"])] == expected["draft"]  # one reference stops after an EOS
            assert matches or expected["margin"] < NEAR_TIE, (key, drafts[key], expected)
            if not matches:
                break
            if "confidence" in expected:
                assert confidences[key][: len(expected["draft"])] == pytest.approx(expected["confidence"], abs=1e-3)


def read_config(name):
    return json.loads((DATA / name / "config.json").read_text())


def altered(name, folder, *, without=(), tensors=None, **config):
    """A copy with other config keys. `tensors` maps the stored tensors to those that are wanted."""
    copy_model(DATA / name, folder)
    kept = {key: value for key, value in read_config(name).items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept | config))
    if tensors:
        save_file(tensors(load_file(DATA / name / "model.safetensors")), folder / "model.safetensors")
    return folder


EVERY_MODE = {
    "dspark": pair("dspark-deepspec"),
    "dspark-fill-in": pair("dspark-speculators"),
    "dflash": pair("dflash-speculators"),
    "eagle3": pair("eagle3-original"),
    "eagle3-tree": tree("eagle3-speculators", 4, 3),
    "eagle3-static": pair("eagle3-deepspec", max_draft_len=2, eagle_choices=[[0], [1], [0, 0], [1, 0]]),
    "mtp": pair("mtp-deepseek-v3-k3"),
    "mtp-vanilla": pair("mtp-deepseek-v3-k3", use_mtp_vanilla=True),
    "mtp-tree": tree("mtp-deepseek-v3", 3, 2),
    "pard": pair("pard"),
}
