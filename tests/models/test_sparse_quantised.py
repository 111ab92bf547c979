"""DeepSeek-V4 and GLM-5.2 in their published formats: FP8 in blocks, and in V4's experts FP4."""

import json
import re
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from spec_exec.checkpoints.families import read_decoder_spec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.distributed.group import Group
from spec_exec.errors import CheckpointError
from spec_exec.kernels.reference import ReferenceKernels
from spec_exec.models.causal_lm import CausalLM

from foreign_models import extend, write
from native_logits import our_logits
from probes import step_of
from sparse_models import write_sparse
from thread_ranks import on_ranks

BLOCK = (16, 8)
QUANTISED = {
    "deepseek-v4": r"\.(w[123]|wq_[ab]|wo_[ab]|attn\.wkv)\.weight",
    "glm-5.2": r"(_proj|_with_mqa|wq_b|wk)(?<!weights_proj)\.weight",
}
SIZES = {"deepseek-v4": {"hidden_size": 64, "moe_intermediate_size": 64}, "glm-5.2": {}}


def write_published(folder, name):
    """Returns the quantised checkpoint and its twin. The scales are powers of two, so the twin is exact."""
    twin = folder / "twin"
    write_sparse(twin, name, **SIZES[name])
    is_v4 = name == "deepseek-v4"
    floats = {key: value.clone() for key, value in load_file(twin / "model.safetensors").items()}
    stored = dict(floats)
    for key in filter(re.compile(QUANTISED[name]).search, floats):
        rows, columns = floats[key].shape
        is_fp4 = is_v4 and ".experts." in key
        block = (1, 32) if is_fp4 else BLOCK
        scales = 2.0 ** torch.randint(-5, -3, (-(-rows // block[0]), -(-columns // block[1])))
        each = torch.kron(scales, torch.ones(block))[:rows, :columns]
        if is_fp4:
            stored[key] = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
            floats[key] = Fp8Dequantize(None)._unpack_fp4(stored[key]) * each
        else:
            stored[key] = (floats[key] / each).to(torch.float8_e4m3fn)
            floats[key] = stored[key].float() * each
        if is_v4:
            stored[key.replace(".weight", ".scale")] = scales.to(torch.float8_e8m0fnu)
        else:
            stored[f"{key}_scale_inv"] = scales
    config = json.loads((extend(twin, floats) / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": BLOCK}
    return write(folder / "quantised", config | ({"expert_dtype": "fp4"} if is_v4 else {}), stored), twin


@pytest.mark.parametrize(("name", "expert_format"), [("deepseek-v4", "fp4"), ("glm-5.2", "fp8")])
def test_weights_stay_as_stored_and_give_the_twins_logits_over_ranks(make_llm, tmp_path, name, expert_format):
    torch.manual_seed(0)
    quantised, twin = write_published(tmp_path, name)
    expected = our_logits(twin)
    assert_close(our_logits(quantised, "reference"), expected, atol=3e-4, rtol=3e-4)
    for logits in on_ranks(4, lambda group: our_logits(quantised, "reference", group, expert_parallel_size=2)):
        assert_close(logits, expected, atol=3e-4, rtol=3e-4)
    assert (our_logits(quantised) - expected).abs().median() < 0.05  # the C++ kernels round FP4's inputs to int8

    llm = make_llm(quantised, skip_tokenizer_init=True, backend_kernels="reference")
    layer = step_of(llm).target._run_layers._layers[1]
    assert layer.mlp.experts.down_proj.weight_format.name == expert_format
    assert layer.attention.q_a_proj.weight_format.name == "fp8"


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("glm-5.2", "model.layers.1.self_attn.q_b_proj.weight"),
        ("glm-5.2", "model.layers.1.self_attn.o_proj.weight"),
        ("glm-5.2", "model.layers.1.mlp.experts.1.up_proj.weight"),
        ("glm-5.2", "model.layers.1.mlp.experts.1.down_proj.weight"),
        ("deepseek-v4", "layers.1.ffn.experts.1.w1.scale"),
        ("deepseek-v4", "layers.1.ffn.experts.1.w2.scale"),
    ],
)
def test_a_rank_reads_only_its_own_shard(tmp_path, name, part):
    """A NaN is refused when it is read. In a matrix's last corner, only the last rank comes upon it."""
    quantised, _ = write_published(tmp_path, name)
    damaged = load_file(quantised / "model.safetensors")[part].clone()
    damaged.view(torch.uint8)[-1, -1] = 0xFF
    checkpoint = Checkpoint(str(extend(quantised, {part: damaged})))
    load = partial(CausalLM, checkpoint, read_decoder_spec(checkpoint), ReferenceKernels(torch.float32, 1))
    load(Group(rank=0, size=2))
    with pytest.raises(CheckpointError, match="NaN"):
        load(Group(rank=1, size=2))
