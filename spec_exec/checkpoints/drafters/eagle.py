"""Reads an Eagle3 drafter's config into one description, from the layout of its authors, speculators or DeepSpec."""

import logging
from dataclasses import dataclass, replace
from typing import NamedTuple

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.drafters.config import DrafterConfig
from spec_exec.checkpoints.drafters.layers import gemma4_layers
from spec_exec.checkpoints.drafters.routing import Route
from spec_exec.checkpoints.drafters.unsupported import check_eagle_settings
from spec_exec.checkpoints.target_spec import TargetSpec
from spec_exec.config.drafters import FINAL_STATE, Eagle3DecodingConfig
from spec_exec.errors import ConfigError

logger = logging.getLogger(__name__)

# What to add to a layer id to get its tap. Tap t is the input of layer t, and so the output of layer t - 1.
_COUNTS_INPUTS = 0
_COUNTS_OUTPUTS = 1

_AUX_IDS = "eagle_aux_hidden_state_layer_ids"
_SHIFT_BY_KEY = {
    "target_layer_ids": _COUNTS_OUTPUTS,
    _AUX_IDS: _COUNTS_INPUTS,
    "aux_hidden_state_layer_ids": _COUNTS_INPUTS,
}


@dataclass(frozen=True, kw_only=True)
class EagleSpec:
    """An Eagle3 drafter, whichever tool exported it."""

    decoder: DecoderSpec  # its own layers
    draft_vocab_size: int  # how many tokens its head scores
    trained_len: int | None  # the draft length that it was trained for, if the config says

    # How it reads the target.
    taps: tuple[int, ...]
    target_hidden_size: int
    reads_final_state: bool  # the last tap is the output of the target's last layer, and goes through its final norm
    has_fc: bool  # `fc` projects the joined taps. Without it, the one tap is the final state
    norm_before_fc: bool  # one norm runs over the joined taps
    fc_norm: bool  # each tap has a norm of its own

    # How it passes states on.
    norm_before_residual: bool  # the first layer's residual is the incoming state after its norm, rather than before
    norm_output: bool  # the next draft's row gets the output after the final norm, rather than before


def read_eagle_spec(route: Route, options: Eagle3DecodingConfig, target: TargetSpec) -> EagleSpec:
    """Returns the description of the drafter at `route`, after checking that it suits the target."""
    config = route.config
    route.checkpoint.check_readable()
    check_eagle_settings(config)
    decoder = _read_decoder(config, target)
    logit_scale = config.factor("logit_scale")
    if logit_scale != 1:
        decoder = replace(decoder, logit_scale=logit_scale)

    norm_before_fc = _flag(config, "norm_before_fc")
    fc_norm = _flag(config, "fc_norm")
    if norm_before_fc and fc_norm:
        raise config.refusal("norm_before_fc conflicts with fc_norm. Remove the wrong one.")

    # As in TensorRT-LLM, a drafter that captures the final state alone has no `fc`.
    captures_only_final_state = options.eagle3_layers_to_capture == {FINAL_STATE}
    has_fc = _flag(config, "use_aux_hidden_state", default=True) and not captures_only_final_state
    if has_fc:
        taps = _read_taps(config, _given_layer_ids(options, target), target)
    elif (options.layer_ids and not captures_only_final_state) or decoder.hidden_size != target.hidden_size:
        reason = "eagle3_layers_to_capture is [-1]" if captures_only_final_state else "use_aux_hidden_state is false"
        raise config.refusal(f"{reason}, so it can only read the target's last state, at its width.")
    else:
        taps = (target.num_layers,)

    return EagleSpec(
        decoder=decoder,
        draft_vocab_size=config.draft_vocab_size(decoder),
        trained_len=config.get("ttt_length", int) or config.speculative_tokens(),
        taps=taps,
        target_hidden_size=target.hidden_size,
        reads_final_state=options.captures_final_state or not has_fc,
        has_fc=has_fc,
        norm_before_fc=norm_before_fc,
        fc_norm=fc_norm,
        norm_before_residual=config.override(
            "norm_before_residual", given=options.norm_before_residual, own=_flag(config, "norm_before_residual")
        ),
        norm_output=_flag(config, "norm_output") or _flag(config, "return_hidden_post_norm"),
    )


def _read_decoder(config: DrafterConfig, target: TargetSpec) -> DecoderSpec:
    """Returns the drafter's own layers. It refuses a family that cannot run, and a drafter for another target."""
    if any("Llama" in name for name in config.architectures):
        family = "llama"  # the authors' layout has Llama layers, though its model_type may be the target's
    else:
        family = config.get("model_type", str, "llama")
    is_gemma = family.startswith("gemma4")
    if not is_gemma and family not in ("llama", "qwen3"):
        raise config.refusal(f"its model_type is {family}. Use an Eagle3 drafter with llama, qwen3 or gemma4 layers.")
    config.check_suits(target)

    if not is_gemma:
        return config.layers(family)
    decoder = gemma4_layers(config)
    if decoder.num_layers > 1:
        raise config.refusal(f"num_hidden_layers is {decoder.num_layers}. Use a Gemma 4 Eagle3 drafter of one layer.")
    return decoder


def _flag(config: DrafterConfig, key: str, default: bool = False) -> bool:
    """Returns a switch that may be at the top of the config or inside `eagle_config`."""
    spellings = (key, f"eagle_config.{key}")
    stated = config.agreed({spelling: config.get(spelling, bool) for spelling in spellings})
    return default if stated is None else stated


class _LayerIds(NamedTuple):
    """The target layers that a drafter reads, as one key of its config lists them."""

    key: str
    ids: list[int]
    shift: int  # `_COUNTS_INPUTS` or `_COUNTS_OUTPUTS`

    @property
    def taps(self) -> list[int]:
        return [index + self.shift for index in self.ids]


def _given_layer_ids(options: Eagle3DecodingConfig, target: TargetSpec) -> list[int] | None:
    """Returns the layers whose outputs the options ask for. The final state is the last layer's, and comes last."""
    if options.layer_ids is None or not options.captures_final_state:
        return options.layer_ids
    last_layer = target.num_layers - 1
    others = [layer_id for layer_id in options.layer_ids if layer_id != FINAL_STATE]
    if last_layer in others:
        raise ConfigError(
            f"speculative_config.eagle3_layers_to_capture has {last_layer} and -1, the last layer's output before and "
            "after the final norm, but a drafter can read only one of them. Remove the other."
        )
    return [*others, last_layer]


def _read_taps(config: DrafterConfig, given_ids: list[int] | None, target: TargetSpec) -> tuple[int, ...]:
    """Returns the taps of the ids that were given as an option, or else of the checkpoint's own."""
    own = _own_layer_ids(config, target.num_layers)
    if given_ids is None:
        return config.taps(own.key, own.ids, own.shift, target)
    own_as_outputs = [tap - _COUNTS_OUTPUTS for tap in own.taps]
    ids = config.override("target_layer_ids", given=given_ids, own=own_as_outputs)
    return config.taps("speculative_config.target_layer_ids", ids, _COUNTS_OUTPUTS, target)


def _own_layer_ids(config: DrafterConfig, num_target_layers: int) -> _LayerIds:
    """Returns the ids at the top of the config, or else those inside `eagle_config`, or else the authors' default."""
    stated = []
    for key, shift in _SHIFT_BY_KEY.items():
        if ids := config.layer_ids(key):
            stated.append(_LayerIds(key, ids, shift))
    if stated:
        config.agreed({each.key: each.taps for each in stated})  # refuses keys that name different taps
        return stated[0]

    nested_key = f"eagle_config.{_AUX_IDS}"
    if ids := config.layer_ids(nested_key):
        # The authors' default counts inputs and starts with 2, and no output has the number of layers as its id.
        counts_inputs = ids[0] == 2 or num_target_layers in ids
        logger.warning(
            "Exporters count %s in two ways; %s in %s is read as layers' %s. To overrule that, set "
            "speculative_config.target_layer_ids.",
            nested_key,
            ids,
            config.name,
            "inputs" if counts_inputs else "outputs",
        )
        return _LayerIds(nested_key, ids, _COUNTS_INPUTS if counts_inputs else _COUNTS_OUTPUTS)

    low_middle_high = [2, num_target_layers // 2, num_target_layers - 3]
    return _LayerIds(f"the default for {_AUX_IDS}", low_middle_high, _COUNTS_INPUTS)
