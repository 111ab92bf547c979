import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from spec_exec import ConfigError, SamplingParams

from probes import ids
from tiny_models import PROMPTS

EXAMPLE = Path(__file__).parents[2] / "examples" / "phrases_mode"


def test_the_example_mode_works_once_it_is_installed(make_llm, plain, tmp_path, monkeypatch):
    speculation = {"decoding_type": "Phrases", "phrases": ["this is about", "is made of wood ."]}
    with pytest.raises(ConfigError, match="no installed mode is called Phrases"):
        make_llm(speculative_config=speculation)

    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--target", tmp_path / "site"]
    source = shutil.copytree(EXAMPLE, tmp_path / "source")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, source], check=True)
    monkeypatch.syspath_prepend(tmp_path / "site")

    params = SamplingParams(max_tokens=64)
    outputs = make_llm(speculative_config=speculation).generate(PROMPTS, params)
    assert ids(outputs) == ids(plain.generate(PROMPTS, params))
    assert sum(output.outputs[0].speculative_decoding.total_accepted_draft_tokens for output in outputs) >= 12
    with pytest.raises(ConfigError, match=r"speculative_config.phrase: unknown option; did you mean phrases"):
        make_llm(speculative_config=speculation | {"phrase": "a"})
