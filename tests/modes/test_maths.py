"""What the conformance traces lack, against plain statements of the maths: every draft's logits in every round."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from spec_exec import SamplingParams

from conformance import MTP, altered, read_config
from plain_maths import MtpStatement, Statement
from probes import record_draft_logits, record_drafts
from random_drafters import HIDDEN, noise, write_dflash2, write_eagle3, write_mtp_model
from tiny_models import DEEPSEEK, GROUPED, PROMPTS, TARGET

DEEPSPEC = {"taps": (2, 4, 6), "width": 7}
SPECULATORS = {"taps": (1, 4, 6), "width": 8, "fill_in": True}
SLIDING_FIRST = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}


@pytest.fixture
def check(make_llm):
    def check(target, speculation, expected, prompt=PROMPTS[0], **options):
        options |= {"max_num_tokens": 9, "kv_cache_config": {"tokens_per_block": 4}}
        llm = make_llm(target, dtype="float32", speculative_config=speculation, **options)
        drafts, logits = record_drafts(llm), record_draft_logits(llm)
        output = llm.generate(prompt, SamplingParams(max_tokens=24, ignore_eos=True))
        text = prompt + output.outputs[0].token_ids
        rounds = [
            (anchor, draft)
            for (_, anchor), draft in drafts.items()
            if len(draft) == llm.args.speculative_config.max_draft_len
        ]
        assert len(rounds) >= 3
        for index, (anchor, draft) in enumerate(rounds[:8]):
            ours = torch.cat(logits[index * len(draft) : (index + 1) * len(draft)])
            assert_close(ours, expected(text[: anchor + 1], draft), atol=2e-3, rtol=1e-3)

    torch.manual_seed(0)
    return check


@pytest.fixture
def check_block(check):
    return lambda drafter, options=(), **reading: check(
        TARGET, {"speculative_model": drafter, **dict(options)}, partial(Statement(TARGET, drafter).block, **reading)
    )


@pytest.mark.parametrize(("name", "reading"), [("dspark-deepspec", DEEPSPEC), ("dspark-speculators", SPECULATORS)])
@pytest.mark.parametrize(("kind", "part", "shape"), [("Gated", "gate_proj", (16, 80)), ("rnn", "joint_proj", (48, 96))])
def test_markov_heads(check_block, tmp_path, name, reading, kind, part, shape):
    added = noise({f"markov_head.{part}.weight": shape, f"markov_head.{part}.bias": shape[:1]})
    check_block(altered(name, tmp_path / "d", tensors=lambda own: own | added, markov_head_type=kind), **reading)


def test_a_shorter_draft_is_a_prefix_of_the_trained_block(check_block, tmp_path):
    check_block(altered("dspark-deepspec", tmp_path / "d"), {"max_draft_len": 3}, **DEEPSPEC)


def test_the_markov_head_can_be_turned_off(check, tmp_path):
    without = Statement(TARGET, altered("dspark-deepspec", tmp_path / "without", markov_rank=0))
    speculation = {"speculative_model": altered("dspark-deepspec", tmp_path / "d"), "markov_rank": 0}
    check(TARGET, speculation, partial(without.block, **DEEPSPEC))


@pytest.mark.parametrize("non_causal", [False, True])
def test_a_speculators_window_is_the_one_of_training(check_block, tmp_path, non_causal):
    def sees(layer, anchor, query, key):
        return layer == 1 or (key >= anchor - 5 and (non_causal or key <= query))

    decoder = read_config("dspark-speculators")["transformer_layer_config"] | SLIDING_FIRST
    decoder["rope_parameters"] = {
        "sliding_attention": decoder["rope_parameters"],
        "full_attention": {"rope_theta": 9.0},
    }
    changes = {"transformer_layer_config": decoder, "sliding_window_non_causal": non_causal}
    check_block(altered("dspark-speculators", tmp_path / "d", **changes), sees=sees, **SPECULATORS)


def z_lab(folder, nested=(), **config):
    """Fill-in, with borrowed tables and its settings in `dflash_config`."""
    return altered(
        "dflash-deepspec",
        folder,
        without=["target_layer_ids", "mask_token_id", "markov_rank", "enable_confidence_head"],
        tensors=lambda own: {name: x for name, x in own.items() if not name.startswith(("embed", "lm_head"))},
        architectures=["DFlashDraftModel"],
        dflash_config={"mask_token_id": 254, "target_layer_ids": [1, 3, 5]} | dict(nested),
        **config,
    )


@pytest.mark.parametrize(
    ("nested", "config", "sees"),
    [
        ({}, {}, lambda layer, anchor, query, key: True),
        ({}, {"is_neox_style": False}, lambda layer, anchor, query, key: True),
        ({}, SLIDING_FIRST, lambda layer, anchor, query, key: layer == 1 or query - 5 < key <= query),
        ({"causal": True}, {}, lambda layer, anchor, query, key: key <= query),
        ({"causal_head": True}, {"rope_is_neox_style": False}, lambda layer, anchor, query, key: key <= query),
        ({"causal": True}, {"is_causal": False}, lambda layer, anchor, query, key: True),
        ({"use_swa": True, "swa_window_size": 9}, {}, lambda layer, anchor, query, key: key > query - 9),
    ],
)
def test_z_labs_layout(check_block, tmp_path, nested, config, sees):
    check_block(z_lab(tmp_path / "d", nested, **config), sees=sees, fill_in=True, **DEEPSPEC)


SCALES = {"input_embedding_scale": 1.25, "output_multiplier": 1.5, "final_logit_softcapping": 20}


@pytest.mark.parametrize(
    ("nested", "config"),
    [
        (SCALES, {"partial_rotary_factor": 0.5}),
        ({}, {"logit_scale": 0.5, "rope_parameters": {"rope_theta": 5e4, "rope_dim": 8}, "partial_rotary_factor": 0.5}),
    ],
)
def test_scales_and_partial_rope(check_block, tmp_path, nested, config):
    check_block(z_lab(tmp_path / "d", nested, **config), fill_in=True, **DEEPSPEC)


def test_attention_sinks_and_scaled_values(check_block, tmp_path):
    sinks = {f"layers.{index}.self_attn.attention_sink_bias": torch.randn(4) + 3 for index in (0, 1)}
    settings = {"attention_sink_bias": True, "attention_value_scale": 0.612}
    drafter = altered("dspark-deepspec", tmp_path / "d", tensors=lambda own: own | sinks, dflash_config=settings)
    check_block(drafter, **DEEPSPEC)


def test_the_embedding_scale_can_be_overridden_and_covers_a_stored_mask(check, tmp_path):
    drafter, mask = z_lab(tmp_path / "d", {"input_embedding_scale": 0.5}), torch.randn(64)
    torch.save(mask, drafter / "mask_embedding.pt")
    scaled = Statement(TARGET, z_lab(tmp_path / "scaled", input_embedding_scale=8))
    speculation = {"speculative_model": drafter, "input_embedding_scale": 8}
    check(TARGET, speculation, partial(scaled.block, fill_in=True, mask=mask, **DEEPSPEC))


@pytest.mark.parametrize(("kernels", "draft_len"), [("auto", None), ("reference", 3)])
def test_dflash2(check, tmp_path, kernels, draft_len):
    drafter = write_dflash2(tmp_path / "d", nested=SCALES, is_causal=False, **SLIDING_FIRST)
    expected = partial(
        Statement(TARGET, drafter).block,
        sees=lambda layer, anchor, query, key: layer == 1 or key > query - 5,
        fill_in=True,
        **DEEPSPEC,
    )
    check(TARGET, {"speculative_model": drafter, "max_draft_len": draft_len}, expected, backend_kernels=kernels)


def test_dflash2_by_speculators_sees_its_whole_block(check_block, tmp_path):
    drafter = write_dflash2(tmp_path / "d", "dspark-speculators-anchor", suffix=".weight", sample_from_anchor=False)
    check_block(drafter, **SPECULATORS)


@pytest.mark.parametrize("as_dict", [False, True])
def test_z_labs_default_layers_and_stored_mask(check_block, tmp_path, as_dict):
    drafter, mask = z_lab(tmp_path / "d", {"target_layer_ids": None}), torch.randn(64)
    tensors = {name: x.clone() for name, x in load_file(drafter / "model.safetensors").items()}
    save_file(tensors | {"fc.weight": tensors["fc.weight"][:, :128].contiguous()}, drafter / "model.safetensors")
    torch.save({"embedding": mask, "mask_token_id": 254} if as_dict else mask, drafter / "mask_embedding.pt")
    check_block(drafter, taps=(2, 6), width=7, fill_in=True, mask=mask)


FIVE_HEADS = {f"layers.0.self_attn.{x}_proj.weight": (40 if x == "q" else 8, 2 * HIDDEN) for x in "qkv"}
FIVE_HEADS["layers.0.self_attn.o_proj.weight"] = (HIDDEN, 40)
EAGLE3_VARIANTS = {
    "fc_norm": ({"fc_norm": True, "shapes": {f"fc_norm.{index}.weight": (HIDDEN,) for index in (0, 1)}}, None, (0, 2)),
    "two layers": ({"layers": 2}, None, (0, 2)),
    "no fc": ({"eagle_config": {"use_aux_hidden_state": False}}, None, (2,)),
    "only the final state": ({"logit_scale": 0.5, "eagle_config": {"return_hidden_post_norm": True}}, {-1}, (2,)),
    "the final state comes last": ({}, {-1, 0}, (1, 2)),
    "heads that do not divide": (
        {"num_attention_heads": 5, "num_key_value_heads": 1, "head_dim": 8, "shapes": FIVE_HEADS},
        None,
        (0, 2),
    ),
}


@pytest.mark.parametrize("variant", EAGLE3_VARIANTS)
def test_eagle3_variants(check, random_model, tmp_path, variant):
    settings, captured, taps = EAGLE3_VARIANTS[variant]
    drafter = write_eagle3(tmp_path, 300, **settings)
    if len(taps) == 1:
        tensors = {
            name: x.clone() for name, x in load_file(drafter / "model.safetensors").items() if name != "fc.weight"
        }
        save_file(tensors, drafter / "model.safetensors")
    statement = partial(Statement(random_model, drafter).eagle3, taps=taps, final=len(taps) == 1 or bool(captured))
    speculation = {"speculative_model": drafter, "eagle3_layers_to_capture": captured}
    check(random_model, speculation, lambda text, drafts: statement(text, drafts[:-1]))


@pytest.mark.parametrize("prompt", [PROMPTS[0], [7]], ids=["long", "shorter than the draft"])
def test_vanilla_mtp_on_one_trained_module(check, prompt):
    check(MTP, {"use_mtp_vanilla": True, "max_draft_len": 3}, MtpStatement(MTP).vanilla, prompt)


@pytest.mark.parametrize(("family", "config"), [("deepseek_v3", DEEPSEEK), ("glm4_moe", GROUPED | {"head_dim": 16})])
@pytest.mark.parametrize(("modules", "length"), [(1, 3), (3, None), (2, 4)])
def test_mtp_modules(check, tmp_path, family, config, modules, length):
    statement = MtpStatement(write_mtp_model(tmp_path, family, modules, **config))
    check(tmp_path, {"max_draft_len": length}, statement.vanilla if modules > 1 else statement.eagle_style)
