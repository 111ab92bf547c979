"""Refuses the settings of a drafter that change its maths in a way that is not implemented, and reports unknown ones.

A setting that is passed over raises no error later, and only lowers the accept length. Those that add or reshape a
tensor are also caught when the weights load.
"""

import logging
from collections.abc import Container, Iterable, Mapping

from spec_exec.checkpoints.drafters.block_keys import CAUSAL_KEYS, LOGIT_SCALE_KEYS, SECTIONS, SINK_KEYS, spellings
from spec_exec.checkpoints.drafters.config import DrafterConfig
from spec_exec.checkpoints.drafters.routing import DSparkVariant, Route

logger = logging.getLogger(__name__)

_SupportedValues = Mapping[str, tuple[object, ...]]
"""For each key, the values that can run. The key may always be absent."""


def _in_any_spelling(**values_by_setting: tuple[object, ...]) -> _SupportedValues:
    return {key: values for setting, values in values_by_setting.items() for key in spellings(setting)}


_ANY_BLOCK_DRAFTER = {
    **_in_any_spelling(
        projector_type=("dflash", "dflash2", "dspark"),
        fixup_head_type=("markov",),
        use_aux_hidden_state=(True,),
        context_window=(),
        selector_softcap_mode=(),
    ),
    "eagle_config.use_aux_hidden_state": (True,),
}
_QWEN3_STYLE = {
    **_in_any_spelling(attention_mode=("gqa", "mha"), draft_ffn_type=("dense",)),
    "draft_residual.kind": ("standard",),
}
# What only drafters with Qwen3's layers have a choice of.
_OTHER_STYLES = {
    **dict.fromkeys([*CAUSAL_KEYS, *SINK_KEYS], (False,)),
    **dict.fromkeys(LOGIT_SCALE_KEYS, (1,)),
    **_in_any_spelling(
        use_swa=(False,),
        attention_value_scale=(1,),
        input_embedding_scale=(1,),
        conv_kernel_size=(0,),
        selector_rank=(0,),
    ),
    **{f"{section}.final_logit_softcapping": (0,) for section in SECTIONS},
}
_EAGLE3 = {
    "eagle_config.eh_proj_before_attn": (False,),
    "eagle_config.parallel_draft_step": (1,),
    "kv_lora_rank": (0,),
}
_DEEP_EAGLE3 = {"eagle_config.next_layer_regular": (True,)}

# The keys within `dspark_config` and `dflash_config` that some reader takes up, or that matter only to training.
_KNOWN_BLOCK_KEYS = frozenset(
    {
        "attention_mode",
        "attention_sink_bias",
        "attention_value_scale",
        "backbone_rotary_base",
        "block_size",
        "causal",
        "causal_head",
        "confidence_head_alpha",
        "confidence_head_with_markov",
        "conv_group_size",
        "conv_kernel_size",
        "draft_ffn_type",
        "enable_confidence_head",
        "final_logit_softcapping",
        "fixup_head_type",
        "input_embedding_scale",
        "loss_decay_gamma",
        "markov_head_type",
        "markov_rank",
        "mask_token",
        "mask_token_id",
        "num_anchors",
        "num_target_layers",
        "output_multiplier",
        "projector_type",
        "sample_from_anchor",
        "selector_rank",
        "selector_top_k",
        "shift_label",
        "sliding_window_non_causal",
        "swa_window_size",
        "target_layer_ids",
        "use_aux_hidden_state",
        "use_confidence_head",
        "use_swa",
    }
)
# The same, within `eagle_config`.
_KNOWN_EAGLE3_KEYS = frozenset(
    {
        "eagle_aux_hidden_state_layer_ids",
        "eh_proj_before_attn",
        "fc_norm",
        "next_layer_regular",
        "norm_before_fc",
        "norm_before_residual",
        "norm_output",
        "parallel_draft_step",
        "return_hidden_post_norm",
        "use_aux_hidden_state",
        # These three only say which norms are stored, and the tensors are checked for that.
        "use_input_layernorm_in_first_layer",
        "use_last_layernorm",
        "use_mtp_layernorm",
    }
)


def check_block_settings(route: Route) -> None:
    """Refuses a DSpark or DFlash drafter with a setting that cannot run, and warns of unknown settings."""
    config = route.config
    _check_values(config, _ANY_BLOCK_DRAFTER)
    if route.variant in (None, DSparkVariant.QWEN3):
        _check_values(config, _QWEN3_STYLE)
    else:
        _check_values(config, _OTHER_STYLES, drafter=f"a {route.architecture}")
    _warn_of_unknown_keys(config, SECTIONS, _KNOWN_BLOCK_KEYS)


def check_eagle_settings(config: DrafterConfig) -> None:
    """Refuses an Eagle3 drafter with a setting that cannot run, and warns of unknown settings."""
    _check_values(config, _EAGLE3)
    if config.get("num_hidden_layers", int, 1) > 1:
        _check_values(config, _DEEP_EAGLE3, drafter="a drafter of several layers")
    _warn_of_unknown_keys(config, ["eagle_config"], _KNOWN_EAGLE3_KEYS)


def _check_values(config: DrafterConfig, supported: _SupportedValues, drafter: str = "a drafter") -> None:
    for key, values in supported.items():
        value = config.look_up(key)
        comparable = value.lower() if isinstance(value, str) else value
        if value is not None and comparable not in values:
            raise config.refusal(
                f"{key} is {value!r:.80}, which is not supported for {drafter}. Use one that was trained without it."
            )


def _warn_of_unknown_keys(config: DrafterConfig, sections: Iterable[str], known: Container[str]) -> None:
    unknown = [
        f"{section}.{key}"
        for section in sections
        for key, value in config.get(section, dict, {}).items()
        if key not in known and value is not None
    ]
    if unknown:
        logger.warning(
            "%s has settings that are unknown here, and are not applied: %s. If they change its maths, fewer drafts "
            "will be accepted; `spec-exec inspect --probe` measures that.",
            config.name,
            ", ".join(unknown),
        )
