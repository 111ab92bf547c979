"""One description of an Eagle3 drafter, in the layout of its authors, of speculators or of DeepSpec."""

import logging
from dataclasses import dataclass

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.drafters.config import DrafterConfig
from spec_exec.checkpoints.drafters.layers import gemma4_layers
from spec_exec.checkpoints.drafters.routing import Route
from spec_exec.checkpoints.target_spec import TargetSpec
from spec_exec.config.drafters import Eagle3DecodingConfig

logger = logging.getLogger(__name__)

_AUX_IDS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True, kw_only=True)
class EagleSpec:
    layers: DecoderSpec
    taps: tuple[int, ...]
    target_hidden_size: int
    draft_vocab_size: int
    trained_len: int | None
    has_fc: bool  # without it, the one tap is the target's last state, after its final norm
    norm_before_fc: bool  # one norm over the joined taps
    fc_norm: bool  # one norm for each tap
    norm_before_residual: bool
    norm_output: bool  # the next draft row gets the output after the final norm


def read_eagle_spec(route: Route, options: Eagle3DecodingConfig, target: TargetSpec) -> EagleSpec:
    config = route.config
    layer_ids = options.layer_ids
    route.checkpoint.check_readable()
    # The authors' layout has Llama layers whatever the target's family, which its model_type may repeat.
    family = (
        "llama" if any("Llama" in name for name in config.architectures) else config.get("model_type", str, "llama")
    )
    if not (is_gemma := family.startswith("gemma4")) and family not in ("llama", "qwen3"):
        raise config.refusal(f"its model_type is {family}. Use an Eagle3 drafter with llama, qwen3 or gemma4 layers.")
    config.check_suits(target)
    layers = gemma4_layers(config) if is_gemma else config.layers(family)
    has_fc = config.get("eagle_config.use_aux_hidden_state", bool, True)
    if is_gemma and layers.num_layers > 1:
        raise config.refusal(f"num_hidden_layers is {layers.num_layers}. Use a Gemma 4 Eagle3 drafter of one layer.")

    def flag(key: str) -> bool:
        return bool(config.agreed({spelling: config.get(spelling, bool) for spelling in (key, f"eagle_config.{key}")}))

    if flag("norm_before_fc") and flag("fc_norm"):
        raise config.refusal("norm_before_fc conflicts with fc_norm. Remove the wrong one.")
    if not has_fc and (layer_ids or layers.hidden_size != target.hidden_size):
        raise config.refusal(
            "use_aux_hidden_state is false, so it can only read the target's last state, at its width."
        )
    return EagleSpec(
        layers=layers,
        taps=_taps(config, layer_ids, target) if has_fc else (target.num_layers,),
        target_hidden_size=target.hidden_size,
        draft_vocab_size=config.draft_vocab_size(layers),
        trained_len=config.get("ttt_length", int) or config.speculative_tokens(),
        has_fc=has_fc,
        norm_before_fc=flag("norm_before_fc"),
        fc_norm=flag("fc_norm"),
        norm_before_residual=config.override(
            "norm_before_residual", options.norm_before_residual, flag("norm_before_residual")
        ),
        norm_output=flag("norm_output"),
    )


def _taps(config: DrafterConfig, layer_ids: list[int] | None, target: TargetSpec) -> tuple[int, ...]:
    key, ids, shift = _own_ids(config, target.num_layers)
    if layer_ids is None:
        return config.taps(key, ids, shift, target)
    config.override("target_layer_ids", layer_ids, [index + shift - 1 for index in ids])
    return config.taps("speculative_config.target_layer_ids", layer_ids, 1, target)


def _own_ids(config: DrafterConfig, depth: int) -> tuple[str, list[int], int]:
    """The key, its ids, and what turns them into taps."""
    shifts = {"target_layer_ids": 1, _AUX_IDS: 0, "aux_hidden_state_layer_ids": 0}
    stated = [(key, ids, shift) for key, shift in shifts.items() if (ids := config.layer_ids(key))]
    if config.agreed({key: [index + shift for index in ids] for key, ids, shift in stated}):
        return stated[0]
    if nested := config.layer_ids(key := f"eagle_config.{_AUX_IDS}"):
        shift = int(nested[0] != 2 and depth not in nested)
        logger.warning(
            "Exporters count %s in two ways; %s in %s is read as layers' %s. To overrule that, set "
            "speculative_config.target_layer_ids.",
            *(key, nested, config.name, "outputs" if shift else "inputs"),
        )
        return key, nested, shift
    return f"the default for {_AUX_IDS}", [2, depth // 2, depth - 3], 0
