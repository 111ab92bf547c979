"""With a large target, a fault in the drafter's tensors shows before the target is loaded."""

import shutil
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from spec_exec import CheckpointError
from spec_exec.models import native_plan

from conformance import EVERY_MODE
from sparse_models import write_with_drafter


class TargetLoadsError(Exception):
    """Start-up has got as far as loading the target."""


@pytest.fixture(autouse=True)
def every_target_is_large(monkeypatch):
    monkeypatch.setattr(native_plan, "_SLOW_TO_LOAD_BYTES", 0)
    monkeypatch.setattr(native_plan, "CausalLM", Mock(side_effect=TargetLoadsError))


def change_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({key: each.clone() for key, each in tensors.items() if each is not None}, folder / "model.safetensors")


@pytest.mark.parametrize("mode", [mode for mode, (_, config) in EVERY_MODE.items() if "speculative_model" in config])
def test_a_drafter_with_files_of_its_own(make_llm, tmp_path, mode):
    target, speculation = EVERY_MODE[mode]
    folder = shutil.copytree(speculation["speculative_model"], tmp_path / "drafter")
    speculation = speculation | {"speculative_model": folder}
    with pytest.raises(TargetLoadsError):
        make_llm(target, speculative_config=speculation)

    key = max(key for key in load_file(folder / "model.safetensors") if key.endswith("down_proj.weight"))
    change_tensors(folder, {key: None})
    with pytest.raises(CheckpointError, match=r"lacks the tensor .*down_proj"):
        make_llm(target, speculative_config=speculation)


@pytest.mark.parametrize(
    ("name", "decoding_type", "changes", "message"),
    [
        ("deepseek-v4", "MTP", {"mtp.0.attn.wkv.weight": None}, "lacks the tensor mtp.0.attn.wkv"),
        ("deepseek-v4", "DSpark", {"mtp.2.attn.wkv.weight": None}, "lacks the tensor mtp.2.attn.wkv"),
        ("deepseek-v4", "DSpark", {"mtp.1.stray": torch.zeros(2)}, "does not explain .mtp.1.stray"),
        ("glm-5.2", "MTP", {"model.layers.4.eh_proj.weight": None}, "lacks the tensor layers.4.eh_proj"),
        ("glm-5.2", "MTP", {"model.layers.4.stray": torch.zeros(2)}, "does not explain .layers.4.stray"),
    ],
)
def test_a_drafter_in_the_targets_files(make_llm, tmp_path, name, decoding_type, changes, message):
    options = {"speculative_config": write_with_drafter(tmp_path, name, decoding_type), "skip_tokenizer_init": True}
    with pytest.raises(TargetLoadsError):
        make_llm(tmp_path, **options)

    change_tensors(tmp_path, changes)
    with pytest.raises(CheckpointError, match=message):
        make_llm(tmp_path, **options)
