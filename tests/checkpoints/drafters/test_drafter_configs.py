"""How a drafter's config is read, and what is refused."""

import copy
import json

import pytest
import torch

from spec_exec import CheckpointError, ConfigError, LlmArgs
from spec_exec.checkpoints.drafters.config import DrafterConfig
from spec_exec.checkpoints.drafters.speculators import flatten
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.executor.startup.resolved_config import ResolvedConfig
from spec_exec.modes.registry import choose_mode

from conformance import MTP, altered, pair, read_config, tree
from tiny_models import TARGET, copy_model

SPECULATORS = read_config("dspark-speculators")
DECODER = SPECULATORS["transformer_layer_config"]
AUX = "eagle_aux_hidden_state_layer_ids"


def read(drafter, **options):
    target, args = Checkpoint(str(TARGET)), LlmArgs(model=TARGET, skip_tokenizer_init=True)
    mode = ResolvedConfig.resolve(args, target, choose_mode({"speculative_model": drafter} | options, target)).mode
    return vars(mode.needs) | mode.describe()


def proposing(default="greedy", **tokens):
    methods = [{"proposal_type": name, "speculative_tokens": count} for name, count in tokens.items()]
    return {"speculators_config": {"default_proposal_method": default, "proposal_methods": methods}}


@pytest.mark.parametrize(
    ("name", "changes", "convention", "gamma", "width"),
    [
        ("dspark-speculators", {"dspark_block_size": 4} | proposing(greedy=6), "fill-in", 4, 8),
        ("dspark-speculators", proposing(tree=3, greedy=6), "fill-in", 6, 8),
        ("dspark-speculators", proposing("other", tree=3, greedy=6), "fill-in", 3, 8),
        ("dspark-speculators", proposing(), "fill-in", 7, 8),
        ("dspark-speculators", proposing() | {"sample_from_anchor": True}, "anchor-first", 8, 8),
        ("dspark-speculators", {"block_size": None}, "fill-in", 7, 8),
        ("dspark-speculators", {"sample_from_anchor": None, "dspark_bonus_anchor": False}, "anchor-first", 7, 8),
        ("dspark-deepspec", {}, "anchor-first", 7, 7),
        ("dspark-deepspec", {"dspark_block_size": 5}, "anchor-first", 5, 7),
        ("dspark-deepspec", {"dspark_block_size": 5, "block_size": None}, "anchor-first", 5, 5),
        ("dspark-deepspec", {"dspark_bonus_anchor": True}, "fill-in", 6, 7),
        ("dspark-deepspec", {"dflash_config": {"sample_from_anchor": False}}, "fill-in", 6, 7),
        ("dflash-deepspec", {}, "anchor-first", 7, 7),
    ],
)
def test_gamma_and_the_width(tmp_path, name, changes, convention, gamma, width):
    found = read(altered(name, tmp_path / "d", **changes))
    assert [found[key] for key in ("convention", "gamma", "max_draft_len", "draft_width")] == [
        convention,
        gamma,
        gamma,
        width,
    ]


@pytest.mark.parametrize(
    ("name", "changes", "options", "taps"),
    [
        ("dspark-speculators", {}, {}, (1, 4, 6)),
        ("dspark-speculators", {}, {"target_layer_ids": [-1, 2, 7]}, (0, 3, 8)),
        ("dspark-deepspec", {"dspark_target_layer_ids": [0, 1, 2]}, {}, (1, 2, 3)),
        (
            "dspark-deepspec",
            {"target_layer_ids": None, "dspark_config": {"target_layer_ids": [0, 2, 4]}},
            {},
            (1, 3, 5),
        ),
        ("dspark-deepspec", {"target_layer_ids": None, "aux_hidden_state_layer_ids": [1, 2, 3]}, {}, (1, 2, 3)),
        ("eagle3-original", {"aux_hidden_state_layer_ids": [1, 2, 3]}, {}, (1, 2, 3)),
        ("eagle3-original", {}, {}, (2, 4, 5)),
        ("eagle3-original", {}, {"eagle3_layers_to_capture": {5, 0, 2}}, (1, 3, 6)),
        ("eagle3-original", {"eagle_config": {AUX: [1, 3, 5]}}, {}, (2, 4, 6)),
        ("eagle3-original", {"eagle_config": {AUX: [2, 3, 5]}}, {}, (2, 3, 5)),
        ("eagle3-original", {"eagle_config": {AUX: [4, 6, 8]}}, {}, (4, 6, 8)),
    ],
)
def test_layer_ids_become_taps(tmp_path, name, changes, options, taps):
    assert read(altered(name, tmp_path / "d", **changes), **options)["taps"] == taps


@pytest.mark.parametrize("name", ["dspark-speculators", "dflash-speculators", "eagle3-speculators"])
def test_a_saved_and_reloaded_config_is_not_shifted_twice(tmp_path, name):
    folder = altered(name, tmp_path / "d", without=["sample_from_anchor"])
    expected, raw = read(folder), Checkpoint(str(folder)).config
    untouched = copy.deepcopy(raw)
    flat = flatten(DrafterConfig(raw, name))
    assert raw == untouched
    assert "transformer_layer_config" not in flat.raw
    assert flat.architectures == raw["architectures"]
    assert flatten(flat) == flat
    (folder / "config.json").write_text(json.dumps(flat.raw))
    assert read(folder) == expected


def test_a_given_block_size_is_the_width(tmp_path):
    found = read(altered("dspark-deepspec", tmp_path / "d", block_size=None, sample_from_anchor=False), block_size=8)
    assert (found["draft_width"], found["gamma"]) == (8, 7)


def test_a_native_config_passes_untouched():
    for name in "dspark-deepspec", "target":
        assert flatten(DrafterConfig(read_config(name), name)).raw == read_config(name)


def test_aliases_may_agree_or_be_null(tmp_path):
    aliases = {
        "target_layer_ids": [0, 3, 5],
        "dspark_target_layer_ids": None,
        "dspark_noise_token_id": 254,
        "dspark_markov_head_type": "Vanilla",
        "dflash_config": {"markov_rank": 16, "mask_token_id": None},
        "hidden_size": 64,
        "head_dim": None,
        "model_type": "speculator",
    }
    assert read(altered("dspark-speculators", tmp_path / "a", **aliases)) == read(
        altered("dspark-speculators", tmp_path / "b")
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"head_dim": 16}, r"head_dim \(16\) conflicts with transformer_layer_config.head_dim \(32\)"),
        ({"target_layer_ids": [1, 4, 6]}, "aux_hidden_state_layer_ids .* conflicts with target_layer_ids"),
        ({"dspark_target_layer_ids": [0, 3]}, "aux_hidden_state_layer_ids .* conflicts with dspark_target_layer_ids"),
        ({"dspark_noise_token_id": 3}, r"dspark_noise_token_id \(3\) conflicts with mask_token_id \(254\)"),
        ({"dspark_markov_rank": 8}, "dspark_markov_rank .* conflicts with markov_rank"),
        ({"dspark_markov_head_type": "rnn"}, "dspark_markov_head_type .* conflicts with markov_head_type"),
        *(
            ({section: {key: value}}, f"(?=.*conflicts with).*{section}.{key}")
            for section in ("dflash_config", "dspark_config")
            for key, value in {
                "target_layer_ids": [1, 4, 6],
                "mask_token_id": 3,
                "markov_rank": 8,
                "markov_head_type": "rnn",
                "block_size": 5,
                "sample_from_anchor": True,
            }.items()
        ),
        ({"dspark_bonus_anchor": False}, "sample_from_anchor .* conflicts with dspark_bonus_anchor"),
        ({"text_config": {}}, "text_config conflicts with transformer_layer_config"),
        ({"transformer_layer_config": DECODER | {"model_type": "llama"}}, "model_type is llama, but must be qwen3"),
        ({"speculators_config": {"algorithm": "eagle3"}}, "speculators_model_type .* conflicts with .*algorithm"),
        *(
            ({flag: value}, f"{flag} should be true or false")
            for flag in ("sample_from_anchor", "enable_confidence_head", "sliding_window_non_causal")
            for value in ("false", 1)
        ),
    ],
)
def test_conflicting_aliases_are_refused(tmp_path, changes, message):
    with pytest.raises(CheckpointError, match=message):
        read(altered("dspark-speculators", tmp_path / "d", **changes))


@pytest.mark.usefixtures("no_weights_fetched")
@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("dspark-deepspec", {"hidden_size": 128}, "hidden_size is 128, but the target's hidden_size is 64"),
        ("dspark-deepspec", {"num_target_layers": 36}, "num_target_layers is 36, .* num_hidden_layers is 8"),
        ("dflash-deepspec", {"vocab_size": 300}, "vocab_size is 300, but the target's vocab_size is 256"),
        ("eagle3-speculators", {"target_hidden_size": 32}, "target_hidden_size is 32, .* hidden_size is 64"),
        ("pard", {"vocab_size": 300}, "vocab_size of .* is 300, but the target's is 256"),
        ("dspark-speculators", {"aux_hidden_state_layer_ids": [1, 4, 9]}, r"aux_hidden.* is \[1, 4, 9\], .* is 8"),
        ("dspark-deepspec", {"target_layer_ids": [3, 1, 5]}, "target_layer_ids .* must rise without repeats"),
        ("eagle3-deepspec", {"target_layer_ids": [1, 1, 5]}, "target_layer_ids .* must rise without repeats"),
        ("dspark-deepspec", {"target_layer_ids": None}, "no target_layer_ids"),
        ("dspark-deepspec", {"target_layer_ids": ["1"]}, "list of integers"),
        ("dspark-deepspec", {"mask_token_id": None}, "no mask_token_id"),
        ("dspark-speculators", {"mask_token_id": 256}, "mask_token_id is 256, but the vocab_size of .* is 256"),
        ("pard", {"pard_token": 256}, "pard_token is 256, but the vocab_size"),
        ("pard", {"ptd_token_id": 3}, "pard_token .* conflicts with ptd_token_id"),
        ("dspark-deepspec", {"markov_head_type": "lstm"}, "markov_head_type is lstm"),
        ("dspark-speculators", {"dspark_block_size": 8}, "dspark_block_size is 8, but a block of 8 .* makes 7"),
        ("dspark-deepspec", {"block_size": None}, "no block_size"),
        ("dspark-deepspec", {"layer_types": ["sliding_attention"] * 2}, "sliding_window is None"),
        ("dspark-deepspec", {"quantization_config": {"quant_method": "awq"}}, "quantised format awq"),
        ("eagle3-speculators-norms", {"fc_norm": True}, "norm_before_fc conflicts with fc_norm"),
    ],
)
def test_a_config_that_cannot_work(make_llm, tmp_path, name, changes, message):
    with pytest.raises(CheckpointError, match=message):
        make_llm(speculative_config={"speculative_model": altered(name, tmp_path / "d", **changes)})


def dropping(name):
    return lambda tensors: {key: value for key, value in tensors.items() if key != name}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("dspark-deepspec", {"target_layer_ids": [1, 3]}, r"fc.weight .* takes 192 features, but 2 .*\(64\) make 128"),
        ("dspark-deepspec", {"markov_head_type": "gated"}, "lacks the tensor markov_head.gate_proj.weight"),
        ("dspark-deepspec", {"markov_rank": 0, "enable_confidence_head": False}, "does not explain .*markov_head"),
        ("dspark-deepspec", {"markov_rank": 8}, r"markov_w1.weight as \[256, 16\], .* implies \[256, 8\]"),
        ("dspark-speculators", {"tensors": dropping("d2t")}, "lacks the tensor d2t"),
        ("dflash-speculators", {"tensors": dropping("lm_head.weight")}, "lacks the tensor lm_head.weight"),
        (
            "eagle3-original",
            {"tensors": lambda own: own | {"d2t": own["d2t"] + torch.arange(176)}},
            "must hold offsets",
        ),
        ("eagle3-speculators-norms", {"norm_before_fc": False}, r"does not explain \(input_norm.weight\)"),
        ("mtp-deepseek-v3", {"tensors": dropping("model.layers.3.hnorm.weight")}, "lacks the tensor layers.3.hnorm"),
        (
            "mtp-deepseek-v3",
            {"tensors": lambda own: own | {"model.layers.3.x": torch.ones(1)}},
            "not explain .layers.3.x",
        ),
    ],
)
def test_a_missing_or_unexplained_tensor(make_llm, tmp_path, name, changes, message):
    folder = altered(name, tmp_path / "d", **changes)
    with pytest.raises(CheckpointError, match=message):
        make_llm(folder if "mtp" in name else TARGET, speculative_config={"speculative_model": folder})


@pytest.mark.usefixtures("no_weights_fetched")
@pytest.mark.parametrize(
    ("models", "message"),
    [
        (
            pair("dspark-speculators", max_draft_len=8),
            r"max_draft_len is 8, but .* at most 7 drafts \(block_size 8",
        ),
        (pair("dspark-deepspec", block_size=5), "block_size is 5, but .* trained with 7"),
        (pair("dflash-deepspec", markov_rank=4), "markov_rank: unknown option"),
        (pair("eagle3-original", use_dynamic_tree=True), "dynamic_tree_max_topK: is required"),
        (tree("eagle3-original", 3, 2, max_total_draft_tokens=7), r"is 7, but a tree needs from .*\(3\) to .*\(6\)"),
        (tree("eagle3-original", 3, 2, eagle_choices=[[0]]), "excludes use_dynamic_tree"),
        (pair("eagle3-original", eagle_choices=[[0], [1, 0]]), r"\[1, 0\] is repeated, or its parent is missing"),
        (pair("eagle3-original", eagle3_model_arch="mistral_large3"), "eagle3_model_arch: .* is not supported"),
        (tree("mtp-deepseek-v3", 2, 2, use_mtp_vanilla=True), "use_dynamic_tree needs one MTP layer"),
        (tree("mtp-deepseek-v3", 2, 2, use_relaxed_acceptance_for_thinking=True), "needs a chain"),
        (pair("pard", sa_config={"threshold": 0}), "sa_config.threshold"),
        (pair("pard", sa_spec_threshold=3), "needs use_sa_spec"),
    ],
)
def test_options_that_cannot_work(make_llm, models, message):
    with pytest.raises(ConfigError, match=message):
        make_llm(models.target, speculative_config=models.speculation)


def test_replacement_mtp_layers_must_suit_the_target(make_llm, tmp_path):
    other = copy_model(MTP, tmp_path / "other", num_hidden_layers=2)
    with pytest.raises(ValueError, match=r"num_hidden_layers is 2, but the target's num_hidden_layers is 3"):
        make_llm(MTP, speculative_config={"decoding_type": "MTP", "speculative_model": other})


def test_the_older_name_for_mtps_draft_length(make_llm, caplog):
    llm = make_llm(MTP, speculative_config={"decoding_type": "MTP", "num_nextn_predict_layers": 3})
    assert llm.args.speculative_config.max_draft_len == 3
    assert "is taken for max_draft_len" in caplog.text
