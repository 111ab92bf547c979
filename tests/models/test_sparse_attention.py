"""DeepSeek-V3.2, GLM-5 and DeepSeek-V4 on native code. The text is longer than their windows, top-k and groups."""

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from spec_exec import LLM, CheckpointError, ConfigError, SamplingParams
from spec_exec.checkpoints.families import read_decoder_spec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.models.tensor_check import check_tensors

from family_models import FAMILIES, write_family
from foreign_models import as_v4, extend, write
from native_logits import TOKENS, our_logits
from probes import ids, record_draft_logits
from resolving import resolve
from sparse_models import SPARSE_FAMILIES, add_sparse_mtp, write_sparse, write_with_drafter
from thread_ranks import on_ranks

PROMPT = TOKENS[:21].tolist()


def assert_logits_match(ours, model):
    assert_close(ours, model(TOKENS[None]).logits[0], atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("name", SPARSE_FAMILIES)
def test_logits_match_transformers(tmp_path, name):
    model = write_sparse(tmp_path, name)
    for backend in "cpu", "reference":
        assert_logits_match(our_logits(tmp_path, backend), model)
    assert torch.equal(our_logits(tmp_path), our_logits(tmp_path, chunks=(3, 1, 9, 2, 31, 24)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glm-5.2", "deepseek-v4"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.timeout(900)
def test_logits_on_triton_match_transformers(tmp_path, name):
    model = write_sparse(tmp_path, name)
    assert_logits_match(our_logits(tmp_path, "triton"), model)


@pytest.mark.parametrize("original", [True, False])
def test_deepseek_v4_loads_as_transformers_saves_it(tmp_path, original):
    model = write_sparse(tmp_path / "published", "deepseek-v4")
    model.save_pretrained(tmp_path / "saved", save_original_format=original)
    assert_logits_match(our_logits(tmp_path / "saved"), model)


def test_a_token_may_be_hashed_to_one_expert_twice(tmp_path):
    model = write_sparse(tmp_path, "deepseek-v4")
    model.model.layers[0].mlp.gate.tid2eid[::2] = 2
    extend(tmp_path, as_v4(model.state_dict()))
    assert_logits_match(our_logits(tmp_path), model)


@pytest.mark.parametrize(
    ("name", "ranks", "sets"), [("glm-5.2", 2, 1), ("glm-5.2", 4, 2), ("deepseek-v4", 2, 2), ("deepseek-v4", 4, 1)]
)
def test_logits_over_ranks_match_transformers(tmp_path, name, ranks, sets):
    model = write_sparse(tmp_path, name)
    for logits in on_ranks(ranks, lambda group: our_logits(tmp_path, group=group, expert_parallel_size=sets)):
        assert_logits_match(logits, model)


def test_stacked_experts_with_biases_divide_into_sets(tmp_path):
    model = write_family(tmp_path, "gpt-oss", num_local_experts=6)
    for logits in on_ranks(4, lambda group: our_logits(tmp_path, group=group, expert_parallel_size=2)):
        assert_logits_match(logits, model)


@pytest.mark.parametrize("name", ["deepseek-v3.2", "glm-5.2"])
def test_an_mtp_layer_drafts_with_an_indexer_of_its_own(make_llm, tmp_path, name):
    model = write_sparse(tmp_path, name)
    donor = add_sparse_mtp(tmp_path, name)
    stored = load_file(tmp_path / "model.safetensors")
    own = {
        key.split(".", 3)[3]: value.float()
        for key, value in stored.items()
        if f"layers.{len(model.model.layers)}." in key
    }
    speculation = {"decoding_type": "MTP", "max_draft_len": 1, "draft_quantization": "none", "adaptive": False}
    llm = make_llm(tmp_path, speculative_config=speculation, skip_tokenizer_init=True, dtype="float32")
    logits = record_draft_logits(llm)
    (answer,) = ids([llm.generate(PROMPT, SamplingParams(max_tokens=4, ignore_eos=True))])

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], own[f"{name}.weight"], model.config.rms_norm_eps)

    states = model.model(torch.tensor([PROMPT])).last_hidden_state
    embedded = model.model.embed_tokens(torch.tensor([PROMPT[1:] + answer[:1]]))
    joined = torch.cat([norm(embedded, "enorm"), norm(states, "hnorm")], dim=2)
    donor.model.norm.weight.copy_(own["shared_head.norm.weight"])
    drafted = donor.model(inputs_embeds=joined @ own["eh_proj.weight"].T).last_hidden_state
    assert_close(logits[0][0], model.lm_head(drafted[0, -1]), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 2, "moe_expert_parallel_size": 4}, "4 does not divide tensor_parallel_size.* 1, 2"),
        ({"tensor_parallel_size": 4, "moe_expert_parallel_size": 4, "moe_tensor_parallel_size": 2}, "4 times moe_"),
        ({"tensor_parallel_size": 3}, "do not divide among 3 ranks. Choose from 1, 2, 4"),
        (
            {"speculative_config": {"decoding_type": "MTP", "use_dynamic_tree": True, "dynamic_tree_max_topK": 2}},
            "cannot verify a tree",
        ),
        (
            {"speculative_config": {"decoding_type": "MTP", "use_mtp_vanilla": True}},
            "Remove speculative_config.use_mtp",
        ),
    ],
)
def test_what_cannot_run_is_refused(tmp_path, options, message):
    write_with_drafter(tmp_path, "glm-5", "MTP")
    with pytest.raises(ConfigError, match=message):
        LLM(tmp_path, skip_tokenizer_init=True, **options)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"tensor_parallel_size": 2}, "the model has no experts"), ({"model_impl": "transformers"}, "on transformers")],
)
def test_sets_of_experts_that_cannot_apply_get_a_notice(caplog, options, reason):
    resolve(None, moe_expert_parallel_size=2, **options)
    (notice,) = [each for each in caplog.messages if each.startswith("moe_expert_parallel_size has no effect")]
    assert reason in notice


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("glm-5.2", {"index_topk": 0}, "index_topk should be at least 1, but is 0"),
        ("glm-5.2", {"index_head_dim": 4}, "index_head_dim is 4, but RoPE rotates 8"),
        ("glm-5.2", {"indexer_types": ["full", "Shared", "full", "shared"]}, "full or shared for each of the 4"),
        ("deepseek-v4", {"index_topk": -1}, "index_topk should be at least 1, but is -1"),
        ("deepseek-v4", {"sliding_window": 0}, "sliding_window should be at least 1"),
        (
            "deepseek-v4",
            {"layer_types": None, "compress_ratios": [0, 4, 7]},
            "7 is .* a value that its family does not",
        ),
    ],
)
def test_a_size_that_cannot_run_is_named(tmp_path, name, changes, message):
    write_sparse(tmp_path, name)
    extend(tmp_path, {}, **changes)
    with pytest.raises(CheckpointError, match=message):
        read_decoder_spec(Checkpoint(str(tmp_path)))


def test_several_mtp_layers_are_refused_by_name_and_passed_over_by_auto(tmp_path):
    write_with_drafter(tmp_path, "glm-5", "MTP")
    extend(tmp_path, {}, num_nextn_predict_layers=2)
    with pytest.raises(ConfigError, match=r"this one has 2\. Name a drafter, or use lookup"):
        LLM(tmp_path, skip_tokenizer_init=True, speculative_config={"decoding_type": "MTP"})
    with LLM(tmp_path, skip_tokenizer_init=True, speculative_config={"speculative_model": "auto"}) as llm:
        assert llm.args.speculative_config.decoding_type == "SA"


def check(folder):
    checkpoint = Checkpoint(str(folder))
    check_tensors(checkpoint, read_decoder_spec(checkpoint))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers.2.ffn.experts.3.w2.weight": None}, r"lacks the tensor layers.2.ffn.experts.3.w2.weight"),
        ({"layers.0.attn.indexer.wq_b.weight": torch.zeros(2, 2)}, "1 tensors that its config.json does not explain"),
        ({"layers.3.attn.wkv.weight": torch.zeros(2, 2)}, "1 tensors that its config.json does not explain"),
        ({"layers.1.attn.compressor.ape": torch.zeros(2, 2)}, r"as \[2, 2\], but its config.json implies \[4, 32\]"),
    ],
)
def test_a_fault_in_the_tensors_shows_without_loading_them(tmp_path, changes, message):
    write_with_drafter(tmp_path, "deepseek-v4", "DSpark")
    check(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors") | changes
    write(tmp_path, Checkpoint(str(tmp_path)).config, {name: x for name, x in tensors.items() if x is not None})
    with pytest.raises(CheckpointError, match=message):
        check(tmp_path)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.sampled(4)
def test_the_check_of_tensors_passes_every_family(tmp_path, name):
    write_family(tmp_path, name)
    check(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors[max(key for key in tensors if "layers.0." in key and "_proj" in key and "vis" not in key)]
    write(tmp_path, Checkpoint(str(tmp_path)).config, tensors)
    with pytest.raises(CheckpointError, match="lacks the tensor"):
        check(tmp_path)
