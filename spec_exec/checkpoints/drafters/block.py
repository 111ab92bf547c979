"""Reads one description of a DSpark or DFlash drafter, whichever exporter wrote its config.

A misread layout, mask or tap raises no error later, and only lowers the accept length. modes/dspark.py explains the
terms.
"""

import logging
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.drafters.block_keys import (
    CAUSAL_KEYS,
    CONFIDENCE_KEYS,
    declared_anchor_first,
    find,
    find_setting,
    spellings,
)
from spec_exec.checkpoints.drafters.block_layers import qwen3_block_layers
from spec_exec.checkpoints.drafters.config import DrafterConfig
from spec_exec.checkpoints.drafters.dflash2 import ConvolutionSpec, SelectorSpec, read_convolution, read_selector
from spec_exec.checkpoints.drafters.layers import deepseek_v4_layers, gemma4_layers, k3_layers
from spec_exec.checkpoints.drafters.routing import DrafterKind, DSparkVariant, Route
from spec_exec.checkpoints.drafters.unsupported import check_block_settings
from spec_exec.checkpoints.target_spec import TargetSpec
from spec_exec.config.drafters import DFlashDecodingConfig, DSparkDecodingConfig, MarkovHeadType
from spec_exec.errors import ConfigError

logger = logging.getLogger(__name__)

_DEFAULT_MARKOV_RANK = 256
_SPECULATORS_BLOCK_SIZE = 8
_DEEPSEEK_V4_LAYERS = 3  # whatever its num_nextn_predict_layers says


class BlockMask(NamedTuple):
    """What the positions of a block see in one layer."""

    causal: bool  # otherwise each sees the whole block
    window_from_anchor: bool  # a window holds the same context for all of them; otherwise it counts back from each


_WHOLE_BLOCK = BlockMask(causal=False, window_from_anchor=True)


class BlockNames(NamedTuple):
    """What a checkpoint calls the modules around the layers."""

    fc: str = "fc"
    context_norm: str = "hidden_norm"
    norm: str = "norm"
    markov_head: str = "markov_head"
    confidence_head: str = "confidence_head"
    scope: str = ""  # the prefix of all of the drafter's tensors, if they share their files with the target's


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    """A DSpark or DFlash drafter, as its config and the user's options describe it."""

    # The backbone.
    decoder: DecoderSpec
    names: BlockNames
    masks: tuple[BlockMask, ...]  # one for each layer
    taps: tuple[int, ...]
    target_hidden_size: int
    convolution: ConvolutionSpec | None  # DFlash2's

    # The block.
    mask_token: int
    anchor_first: bool  # block position i drafts the token at i + 1; in the fill-in layout, the token at i
    draft_width: int  # always the trained one: in a bidirectional block, the width changes every position's output
    gamma: int  # the most drafts that a block yields

    # The heads.
    draft_vocab_size: int
    selector: SelectorSpec | None  # DFlash2's
    markov_rank: int  # 0 if there is no Markov head
    markov_type: str
    has_confidence: bool  # whether to use a confidence head, if the checkpoint holds one
    confidence_reads_markov: bool

    @property
    def first_drafting_position(self) -> int:
        """The block position that yields the first draft."""
        return _first_drafting_position(self.anchor_first)


def read_block_spec(route: Route, options: DFlashDecodingConfig, target: TargetSpec) -> BlockSpec:
    """Describes the drafter that `route` leads to, and refuses one that does not suit `target`. It reads no weights."""
    config = route.config
    route.checkpoint.check_readable()
    check_block_settings(route)
    decoder, names = _read_decoder(route, target)
    if options.input_embedding_scale is not None:
        scale = config.override("input_embedding_scale", options.input_embedding_scale, decoder.embedding_scale)
        decoder = replace(decoder, embedding_scale=scale)
    anchor_first = _read_anchor_first(route, options)
    draft_width = _read_width(config, options, anchor_first)
    gamma = _read_gamma(config, draft_width, anchor_first)
    if options.block_size not in (None, draft_width, gamma, options.max_draft_len):
        raise ConfigError(
            f"speculative_config.block_size is {options.block_size}, but {config.name} was trained with {draft_width}. "
            "Remove it; max_draft_len sets the number of drafts."
        )
    heads = _read_heads(route, options)
    block = BlockSpec(
        decoder=decoder,
        names=names,
        masks=_read_masks(route, decoder),
        taps=_read_taps(config, options, decoder, target),
        target_hidden_size=target.hidden_size,
        convolution=read_convolution(config, decoder),
        draft_vocab_size=config.draft_vocab_size(decoder),
        selector=read_selector(config, decoder),
        mask_token=_read_mask_token(config, options, decoder),
        anchor_first=anchor_first,
        draft_width=draft_width,
        gamma=gamma,
        markov_rank=heads.markov_rank,
        markov_type=heads.markov_type,
        has_confidence=heads.has_confidence,
        confidence_reads_markov=heads.confidence_reads_markov,
    )
    _check_markov_head_stands_alone(route, block)
    return block


# The backbone.


def _read_decoder(route: Route, target: TargetSpec) -> tuple[DecoderSpec, BlockNames]:
    config = route.config
    if route.variant is DSparkVariant.DEEPSEEK_V4:
        return _read_deepseek_v4_decoder(route, target)
    if route.variant is DSparkVariant.K3:
        config.check_suits(target, depth_key=None)  # its num_target_layers counts the taps
        return k3_layers(config), BlockNames(fc="context_proj", context_norm="context_norm", norm="final_norm")

    config.check_suits(target)
    if route.variant is DSparkVariant.GEMMA4:
        return gemma4_layers(config), BlockNames()
    return qwen3_block_layers(config), BlockNames()


def _read_deepseek_v4_decoder(route: Route, target: TargetSpec) -> tuple[DecoderSpec, BlockNames]:
    """Reads the layers `mtp.0`, `mtp.1`, ... of the target's checkpoint. Its tensor list, if known, gives how many."""
    config = route.config
    tensors = route.checkpoint.listed_tensors() or ()
    stored_indices = {name.split(".")[1] for name in tensors if name.startswith("mtp.")}
    num_layers = len(stored_indices) or config.get("n_mtp_layers", int, _DEEPSEEK_V4_LAYERS)
    decoder = deepseek_v4_layers(config, num_layers)
    config.check_suits(target, "num_hidden_layers", decoder.streams)

    last = f"mtp.{decoder.num_layers - 1}"
    names = BlockNames(
        fc="mtp.0.main_proj",
        context_norm="mtp.0.main_norm",
        norm=f"{last}.norm",
        markov_head=f"{last}.markov_head",
        confidence_head=f"{last}.confidence_head",
        scope="mtp.",
    )
    return decoder, names


def _read_masks(route: Route, decoder: DecoderSpec) -> tuple[BlockMask, ...]:
    """Returns each layer's mask. Only Qwen3-style drafters have a choice of them."""
    config = route.config
    if route.variant not in (None, DSparkVariant.QWEN3):
        return (_WHOLE_BLOCK,) * decoder.num_layers

    non_causal = find(config, spellings("sliding_window_non_causal"), bool)
    if non_causal is not None:  # a speculators export gets the masks that it was trained with
        causal_layers = [window is not None and not non_causal.value for window in decoder.windows]
    else:  # a flat config gets those that vLLM serves it with
        layer_types = config.get("layer_types", list) or [None] * decoder.num_layers
        causal_layers = [layer_type == "sliding_attention" for layer_type in layer_types]

    forced = find(config, CAUSAL_KEYS, bool)
    if forced is not None:
        causal_layers = [forced.value] * decoder.num_layers
    return tuple(BlockMask(causal=causal, window_from_anchor=non_causal is not None) for causal in causal_layers)


class _LayerIds(NamedTuple):
    """The target's layers that a drafter reads, as its config counts them."""

    key: str
    ids: list[int]
    shift: int  # what turns an id into a tap: 1 if it counts layers' outputs, and 0 if it counts their inputs

    @property
    def as_outputs(self) -> list[int]:
        """The ids as `target_layer_ids` would give them."""
        return [layer_id + self.shift - 1 for layer_id in self.ids]


def _read_taps(
    config: DrafterConfig, options: DFlashDecodingConfig, decoder: DecoderSpec, target: TargetSpec
) -> tuple[int, ...]:
    own = _read_layer_ids(config, decoder, target)
    given = options.target_layer_ids
    if given:
        config.override("target_layer_ids", given, None if own is None else own.as_outputs)  # logs a contradiction
        return config.taps("speculative_config.target_layer_ids", given, shift=1, target=target)
    if own is None:
        raise config.refusal("it has no target_layer_ids. Give them as speculative_config.target_layer_ids.")
    return config.taps(own.key, own.ids, own.shift, target)


def _read_layer_ids(config: DrafterConfig, decoder: DecoderSpec, target: TargetSpec) -> _LayerIds | None:
    """Returns the layer ids that the config states or implies, if any."""
    keys_with_ids = [key for key in spellings("target_layer_ids") if config.layer_ids(key)]
    outputs = find(config, keys_with_ids, list)

    # A speculators export counts inputs. If it counts outputs as well, the two must agree.
    inputs_key = "aux_hidden_state_layer_ids"
    input_ids = config.layer_ids(inputs_key)
    if input_ids:
        inputs = _LayerIds(inputs_key, input_ids, shift=0)
        if outputs is not None:
            config.agreed({inputs.key: inputs.as_outputs, outputs.key: outputs.value})
        return inputs
    if outputs is not None:
        return _LayerIds(outputs.key, outputs.value, shift=1)

    # vLLM also takes a block drafter's inputs from Eagle3's key.
    eagle_key = "eagle_aux_hidden_state_layer_ids"
    if eagle_ids := config.layer_ids(eagle_key):
        return _LayerIds(eagle_key, eagle_ids, shift=0)

    is_z_lab = "DFlashDraftModel" in config.architectures and "speculators_model_type" not in config.raw
    if is_z_lab:
        ids = _z_lab_layer_ids(decoder.num_layers, target.num_layers)
        return _LayerIds("z-lab's default for target_layer_ids", ids, shift=1)
    return None


def _z_lab_layer_ids(num_layers: int, num_target_layers: int) -> list[int]:
    """Returns an id for each of the drafter's layers, spaced evenly from the target's second to its third last."""
    if num_layers <= 1:
        return [num_target_layers // 2]
    span = num_target_layers - 4
    return [round(1 + index * span / (num_layers - 1)) for index in range(num_layers)]


# The block.


def _first_drafting_position(anchor_first: bool) -> int:
    return 0 if anchor_first else 1


def _read_anchor_first(route: Route, options: DFlashDecodingConfig) -> bool:
    own = declared_anchor_first(route.config)
    if own is None:
        own = route.variant is not None  # z-lab's drafters have no variant, and their layout is fill-in
    return route.config.override("sample_from_anchor", options.sample_from_anchor, own)


def _read_width(config: DrafterConfig, options: DFlashDecodingConfig, anchor_first: bool) -> int:
    """Returns the trained number of block positions: `block_size`, or else what the stated number of drafts takes."""
    stated_gamma = config.get("dspark_block_size", int)  # despite its name, it counts drafts
    proposed = config.speculative_tokens()
    width_keys = [key for key in spellings("block_size") if key != "dspark_block_size"]
    stated_width = find(config, width_keys, int)
    if stated_width is not None:
        return stated_width.value

    num_drafts = stated_gamma or proposed
    if num_drafts:
        return _first_drafting_position(anchor_first) + num_drafts
    if options.block_size:
        return options.block_size
    if "speculators_model_type" in config.raw:
        return _SPECULATORS_BLOCK_SIZE
    raise config.refusal("it has no block_size. Give the trained one as speculative_config.block_size.")


def _read_gamma(config: DrafterConfig, width: int, anchor_first: bool) -> int:
    """Returns `dspark_block_size`, or else `speculative_tokens`, or else all the drafts that the block can make."""
    capacity = width - _first_drafting_position(anchor_first)
    layout = "anchor-first" if anchor_first else "fill-in"
    block_makes = f"a block of {width} in the {layout} layout makes {capacity} drafts"

    stated = config.get("dspark_block_size", int)
    if stated is not None:
        if not 1 <= stated <= capacity:
            raise config.refusal(f"dspark_block_size is {stated}, but {block_makes}.")
        return stated
    if capacity < 1:
        raise config.refusal(f"block_size is {width}, but {block_makes}.")

    # speculators proposes all that a block makes, so its number hints at the layout that was trained.
    proposed = config.speculative_tokens()
    suggests_fill_in = anchor_first and proposed == width - 1
    if proposed is not None and (proposed > capacity or suggests_fill_in):
        logger.warning(
            "%s proposes %d tokens, but its block of %d makes %d in the %s layout. If few drafts are accepted, "
            "sample_from_anchor is probably wrong.",
            config.name,
            proposed,
            width,
            capacity,
            layout,
        )
    return max(1, min(proposed or capacity, capacity))


def _read_mask_token(config: DrafterConfig, options: DFlashDecodingConfig, decoder: DecoderSpec) -> int:
    found = find(config, spellings("mask_token_id"), int)
    own = None if found is None else found.value
    return config.mask_token("mask_token_id", options.mask_token_id, own, decoder)


# The heads.


class _Heads(NamedTuple):
    """The fields of `BlockSpec` that describe DSpark's two heads."""

    markov_rank: int
    markov_type: str
    has_confidence: bool
    confidence_reads_markov: bool


def _read_heads(route: Route, options: DFlashDecodingConfig) -> _Heads:
    config = route.config
    is_dspark = route.kind is DrafterKind.DSPARK

    trained_rank = find_setting(config, spellings("markov_rank"), int, _DEFAULT_MARKOV_RANK) if is_dspark else 0
    rank = trained_rank
    head_type = find_setting(config, spellings("markov_head_type"), str, "vanilla").lower()
    if isinstance(options, DSparkDecodingConfig):
        rank = config.override("markov_rank", options.markov_rank, rank)
        head_type = config.override("markov_head_type", options.markov_head_type, head_type)
    known_types = get_args(MarkovHeadType)
    if head_type not in known_types:
        raise config.refusal(f"markov_head_type is {head_type}, but must be one of {', '.join(known_types)}.")

    # Turning the Markov head off also disables a confidence head that was trained to read its embeddings.
    reads_markov = trained_rank > 0 and find_setting(
        config, spellings("confidence_head_with_markov"), bool, default=True
    )
    has_its_inputs = rank > 0 or not reads_markov
    is_enabled = find_setting(config, CONFIDENCE_KEYS, bool, default=is_dspark)
    return _Heads(
        markov_rank=rank,
        markov_type=head_type,
        has_confidence=is_enabled and has_its_inputs,
        confidence_reads_markov=reads_markov,
    )


def _check_markov_head_stands_alone(route: Route, block: BlockSpec) -> None:
    """Refuses a Markov head beside another change to the logits, where nothing says which of the two comes first."""
    is_gemma = route.variant is DSparkVariant.GEMMA4  # its cap comes before the Markov bias
    other_changes = {
        "a candidate selector": block.selector is not None,
        "an output_multiplier or logit_scale": block.decoder.logit_scale is not None,
        "final_logit_softcapping": block.decoder.logit_cap is not None and not is_gemma,
    }
    for change, is_present in other_changes.items():
        if is_present and block.markov_rank > 0:
            raise route.config.refusal(
                f"it has both a Markov head and {change}, which is not supported. Remove what it was not trained with."
            )
