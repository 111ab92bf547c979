"""Modes that were written against release 0.1.0 still work, unchanged, when a third party installs them.

`released_plug_ins/` holds that release's example mode and its PARD mode, which the mode guide offers as a model.
"""

import hashlib
from pathlib import Path

import pytest

from spec_exec import SamplingParams

from probes import ids
from surface import installed_modes
from tiny_models import DATA, PROMPTS

FROZEN = Path(__file__).parent / "released_plug_ins"
PARAMS = SamplingParams(max_tokens=64)


@pytest.fixture
def third_party(tmp_path):
    for name in "pard", "phrases_mode":
        (tmp_path / f"released_{name}.py").write_bytes((FROZEN / f"{name}.py").read_bytes())
    with installed_modes(tmp_path, TheirPARD="released_pard:PARDMode", Phrases="released_phrases_mode:PhrasesMode"):
        yield


def accepted(outputs):
    return [output.outputs[0].speculative_decoding.total_accepted_draft_tokens for output in outputs]


def test_the_copies_are_as_they_were_released():
    digests = {path.name: hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in FROZEN.glob("*.py")}
    assert digests == {"pard.py": "8050e546e5f1c071", "phrases_mode.py": "1d78acecf6f1b36e"}


def test_the_released_host_drafter(third_party, make_llm, plain):
    llm = make_llm(speculative_config={"decoding_type": "Phrases", "phrases": ["this is about", "is made of wood ."]})
    outputs = llm.generate(PROMPTS, PARAMS)
    assert ids(outputs) == ids(plain.generate(PROMPTS, PARAMS))
    assert sum(accepted(outputs)) >= 12


def test_the_released_device_drafter(third_party, make_llm, plain):
    theirs, ours = (
        make_llm(speculative_config={"decoding_type": name, "speculative_model": DATA / "pard", "max_draft_len": 4})
        for name in ("TheirPARD", "PARD")
    )
    outputs = theirs.generate(PROMPTS, PARAMS)
    assert ids(outputs) == ids(plain.generate(PROMPTS, PARAMS))
    assert accepted(outputs) == accepted(ours.generate(PROMPTS, PARAMS))
    assert sum(accepted(outputs)) > sum(map(len, ids(outputs))) / 3
