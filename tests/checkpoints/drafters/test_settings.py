"""A setting that changes a drafter's maths is honoured or refused. tests/modes/test_maths.py checks the drafts."""

import pytest

from spec_exec import CheckpointError, ConfigError
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.training.drafter.files import read_spec

import foreign_models
from conformance import altered
from random_drafters import write_dflash2
from resolving import resolve
from tiny_models import DATA, TARGET

SELECTOR = {"selector_rank": 8, "selector_top_k": 4}


def mode_of(drafter, target=TARGET, **options):
    return resolve({"speculative_model": drafter} | options, target).mode


def nested(**settings):
    return {"dflash_config": settings}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("dflash-deepspec", nested(projector_type="domino"), "dflash_config.projector_type is 'domino'"),
        ("dflash-speculators", {"projector_type": "lilicorr"}, "projector_type is 'lilicorr'"),
        ("dflash-deepspec", nested(projector_type="dflash2"), "conv_kernel_size is missing"),
        ("dflash-deepspec", nested(context_window=128), "context_window is 128"),
        ("dflash-deepspec", nested(attention_mode="mla"), "attention_mode is 'mla'"),
        ("dflash-deepspec", nested(use_aux_hidden_state=False), "use_aux_hidden_state is False"),
        ("dflash-deepspec", nested(backbone_rotary_base=5e6), "is 5000000.0, but rope_theta is 50000.0"),
        ("dflash-deepspec", {"draft_residual": {"kind": "mhc"}}, "draft_residual.kind is 'mhc'"),
        ("dflash-deepspec", nested(input_embedding_scale=0), "input_embedding_scale should be positive"),
        ("dflash-deepspec", nested(output_multiplier="2"), "output_multiplier should be a number"),
        ("dflash-deepspec", {"hidden_act": "gelu", "hidden_activation": "gelu"}, "hidden_act is gelu"),
        ("dflash-deepspec", nested(causal_head=1), "causal_head should be true or false"),
        ("dflash-deepspec", {"partial_rotary_factor": 0.5, "is_neox_style": False}, "needs is_neox_style"),
        ("dflash-deepspec", nested(selector_rank=8), "selector_top_k is missing"),
        ("dflash-deepspec", nested(selector_rank=8, selector_top_k=257), "vocab_size is only 256"),
        ("dflash-deepspec", nested(conv_kernel_size=2, conv_group_size=24), r"must divide hidden_size \(64\)"),
        ("dflash-speculators", SELECTOR, "needs the whole vocabulary"),
        ("dflash-speculators", {"draft_ffn_type": "moe"}, "draft_ffn_type is 'moe'"),
        ("dflash-speculators", {"shift_label": True}, "sample_from_anchor .* conflicts with shift_label"),
        ("dspark-deepspec", SELECTOR, "both a Markov head and a candidate selector"),
        ("dspark-deepspec", {"logit_scale": 2}, "both a Markov head and an output_multiplier or logit_scale"),
        ("dspark-deepspec", {"final_logit_softcapping": 30}, "both a Markov head and final_logit_softcapping"),
        ("eagle3-original", {"eagle_config": {"eh_proj_before_attn": True}}, "eh_proj_before_attn is True"),
        ("eagle3-original", {"eagle_config": {"parallel_draft_step": 2}}, "parallel_draft_step is 2"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, name, changes, message):
    with pytest.raises(CheckpointError, match=message):
        mode_of(altered(name, tmp_path / "d", **changes))


def test_other_layers_than_qwen3s_have_no_choice_of_mask(tmp_path):
    with pytest.raises(CheckpointError, match="causal_head is True, which is not supported for a Gemma4DSparkModel"):
        mode_of(altered("dflash-deepspec", tmp_path / "d", architectures=["Gemma4DSparkModel"], causal_head=True))


def test_only_an_unknown_setting_is_reported(tmp_path, caplog):
    neutral = {"attention_sink_bias": False, "attention_mode": "GQA", "backbone_rotary_base": 50000, "num_anchors": 9}
    mode_of(altered("dflash-deepspec", tmp_path / "a", **nested(**neutral)))
    assert "unknown here" not in caplog.text
    mode_of(altered("dflash-deepspec", tmp_path / "b", **nested(new_trick=True)))
    assert "are not applied: dflash_config.new_trick." in caplog.text


@pytest.mark.parametrize(("shift_label", "convention"), [(None, "anchor-first"), (False, "fill-in")])
def test_a_dflash_backbone_with_dsparks_projector_is_dspark(tmp_path, shift_label, convention):
    settings = nested(projector_type="dspark", shift_label=shift_label)
    mode = mode_of(altered("dspark-deepspec", tmp_path / "d", architectures=["DFlashDraftModel"], **settings))
    assert mode.route.kind == "DSpark"
    assert (mode.describe()["convention"], mode.describe()["markov_head"]) == (convention, "vanilla, rank 16")


def test_eagle3s_key_outranks_z_labs_default_layers(tmp_path):
    changes = {"architectures": ["DFlashDraftModel"], "eagle_aux_hidden_state_layer_ids": [1, 2, 3]}
    assert mode_of(altered("dflash-deepspec", tmp_path / "d", target_layer_ids=None, **changes)).needs.taps == (1, 2, 3)


def test_dflash2_is_described_and_its_memory_is_planned(tmp_path):
    mode, plain = (
        mode_of(each, draft_quantization="none") for each in (write_dflash2(tmp_path / "d"), DATA / "dflash-deepspec")
    )
    assert (mode.route.kind, mode.describe()["gamma"], mode.describe()["selector_top_k"]) == ("DFlash", 6, 5)
    assert mode.needs.weight_bytes - plain.needs.weight_bytes == 2 * (4 * 24 * 64 + (2 * 256 + 64) * 12)


def test_minus_one_is_the_final_state_in_one_key_and_the_embedding_in_the_other():
    drafter = DATA / "eagle3-original"
    assert mode_of(drafter, eagle3_layers_to_capture={-1, 0, 3}).needs.taps == (1, 4, 8)
    assert mode_of(drafter, target_layer_ids=[-1, 0, 3]).needs.taps == (0, 1, 4)
    earlier = mode_of(drafter, eagle3_layers_to_capture={0, 2, 4}).alternatives()[0]
    assert earlier == {"eagle3_layers_to_capture": None, "target_layer_ids": [-1, 1, 3]}
    with pytest.raises(ConfigError, match="differs from target_layer_ids"):
        mode_of(drafter, eagle3_layers_to_capture={-1, 0, 3}, target_layer_ids=[-1, 0, 3])
    with pytest.raises(ConfigError, match="has 7 and -1"):
        mode_of(drafter, eagle3_layers_to_capture={-1, 0, 7})


def test_the_probe_tries_the_other_scale_of_gemmas_embedding(tmp_path):
    def scales(*arguments, **options):
        alternatives = mode_of(*arguments, **options).alternatives()
        return [each["input_embedding_scale"] for each in alternatives if "input_embedding_scale" in each]

    foreign_models.write_target(tmp_path, "gemma4_text")
    foreign_models.write_gemma_drafter(tmp_path / "d", kind="DFlash")
    assert scales(tmp_path / "d", tmp_path) == [1]
    assert scales(tmp_path / "d", tmp_path, input_embedding_scale=1) == [foreign_models.HIDDEN**0.5]
    assert scales(DATA / "dflash-deepspec") == []


@pytest.mark.parametrize(
    "changes",
    [
        SELECTOR,
        {"conv_kernel_size": 2, "conv_group_size": 16},
        {"input_embedding_scale": 2},
        {"output_multiplier": 2},
        {"add_swa_attention_sink_bias": True},
        {"attention_value_scale": 0.5},
        {"final_logit_softcapping": 30},
        {"partial_rotary_factor": 0.5},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_the_trainer_refuses_what_it_would_leave_out(tmp_path, changes):
    drafter = Checkpoint(str(altered("dflash-deepspec", tmp_path / "d", **changes)))
    with pytest.raises(CheckpointError, match="cannot be trained on, as it has"):
        read_spec(drafter, Checkpoint(str(TARGET)), resolve(None).spec)
