"""One description of a DSpark or DFlash drafter, whichever exporter wrote its config."""

import logging
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, get_args

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.drafters.block_keys import declared_anchor_first, spellings
from spec_exec.checkpoints.drafters.config import DrafterConfig
from spec_exec.checkpoints.drafters.layers import deepseek_v4_layers, gemma4_layers, k3_layers
from spec_exec.checkpoints.drafters.routing import DrafterKind, DSparkVariant, Route
from spec_exec.checkpoints.target_spec import TargetSpec
from spec_exec.config.drafters import DFlashDecodingConfig, DSparkDecodingConfig, MarkovHeadType
from spec_exec.errors import ConfigError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_DEFAULT_MARKOV_RANK = 256
_SPECULATORS_BLOCK_SIZE = 8
_V4_STAGES = 3  # whatever num_nextn_predict_layers says


class BlockMask(NamedTuple):
    """What the slots of a block see in one layer."""

    causal: bool  # else each sees the whole block
    window_from_anchor: bool  # a window holds the same context for every slot; else it counts back from each


_WHOLE_BLOCK = BlockMask(causal=False, window_from_anchor=True)


class BlockNames(NamedTuple):
    """Of the tensors around the layers."""

    fc: str = "fc"
    context_norm: str = "hidden_norm"
    norm: str = "norm"
    scope: str = ""  # that all of the drafter's start with
    heads: str = ""  # and those of its Markov and confidence heads


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    layers: DecoderSpec
    names: BlockNames
    masks: tuple[BlockMask, ...]
    taps: tuple[int, ...]
    target_hidden_size: int
    draft_vocab_size: int
    mask_token: int
    anchor_first: bool  # slot s drafts the position after its own; else its own, and slot 0 drafts nothing
    draft_width: int  # always the trained one: in a bidirectional block, the width changes every slot's output
    gamma: int  # the most drafts
    markov_rank: int
    markov_type: str
    has_confidence: bool
    confidence_reads_markov: bool


def read_block_spec(route: Route, options: DFlashDecodingConfig, target: TargetSpec) -> BlockSpec:
    config = route.config
    route.checkpoint.check_readable()
    layers, names = _layers(route, target)
    declared = declared_anchor_first(config)
    own_layout = route.variant is not None if declared is None else declared  # z-lab's layout is fill-in
    anchor_first = config.override("sample_from_anchor", options.sample_from_anchor, own_layout)
    draft_width, gamma = _lengths(config, options, anchor_first)

    is_dspark = route.kind is DrafterKind.DSPARK
    trained_rank = _setting(config, "markov_rank", int, _DEFAULT_MARKOV_RANK) if is_dspark else 0
    rank = trained_rank
    head_type = _setting(config, "markov_head_type", str, "vanilla").lower()
    if isinstance(options, DSparkDecodingConfig):
        rank = config.override("markov_rank", options.markov_rank, rank)
        head_type = config.override("markov_head_type", options.markov_head_type, head_type)
    if head_type not in get_args(MarkovHeadType):
        raise config.refusal(
            f"markov_head_type is {head_type}, but must be one of {', '.join(get_args(MarkovHeadType))}."
        )
    reads_markov = trained_rank > 0 and _setting(config, "confidence_head_with_markov", bool, True)
    wants_confidence = _setting(config, "enable_confidence_head", bool, is_dspark)
    return BlockSpec(
        layers=layers,
        names=names,
        masks=_masks(config, layers)
        if route.variant in (None, DSparkVariant.QWEN3)
        else (_WHOLE_BLOCK,) * layers.num_layers,
        taps=_taps(config, options, layers, target),
        target_hidden_size=target.hidden_size,
        draft_vocab_size=config.draft_vocab_size(layers),
        mask_token=_mask_token(config, options, layers),
        anchor_first=anchor_first,
        draft_width=draft_width,
        gamma=gamma,
        markov_rank=rank,
        markov_type=head_type,
        has_confidence=wants_confidence and (rank > 0 or not reads_markov),
        confidence_reads_markov=reads_markov,
    )


def _layers(route: Route, target: TargetSpec) -> tuple[DecoderSpec, BlockNames]:
    config = route.config
    if route.variant is DSparkVariant.DEEPSEEK_V4:
        stages = {name.split(".")[1] for name in route.checkpoint.listed_tensors() or () if name.startswith("mtp.")}
        layers = deepseek_v4_layers(config, len(stages) or config.get("n_mtp_layers", int, _V4_STAGES))
        config.check_suits(target, "num_hidden_layers", layers.streams)
        last = f"mtp.{layers.num_layers - 1}."
        return layers, BlockNames("mtp.0.main_proj", "mtp.0.main_norm", f"{last}norm", "mtp.", last)
    if route.variant is DSparkVariant.K3:
        config.check_suits(target, depth_key=None)  # its num_target_layers counts the taps
        return k3_layers(config), BlockNames("context_proj", "context_norm", "final_norm")
    config.check_suits(target)
    if route.variant is DSparkVariant.GEMMA4:
        return gemma4_layers(config), BlockNames()
    all_slide = config.get("dflash_config.use_swa", bool, False)
    window = config.get("dflash_config.swa_window_size", int)
    return config.layers("qwen3", all_slide=all_slide, window=window), BlockNames()


def _first(config: DrafterConfig, keys: list[str], kind: type[T]) -> tuple[str, T] | None:
    given = [(key, value) for key in keys if (value := config.get(key, kind)) is not None]
    for key, value in given[1:]:
        if value != given[0][1]:
            logger.warning("In %s, %s (%s) outranks %s (%s).", config.name, *given[0], key, value)
    return given[0] if given else None


def _setting(config: DrafterConfig, key: str, kind: type[T], default: T) -> T:
    found = _first(config, spellings(key), kind)
    return found[1] if found else default


def _lengths(config: DrafterConfig, options: DFlashDecodingConfig, anchor_first: bool) -> tuple[int, int]:
    """The block's width, and gamma: `dspark_block_size`, else `speculative_tokens`, else all that the block drafts."""
    idle_slots = int(not anchor_first)
    explicit = config.get("dspark_block_size", int)
    proposed = config.speculative_tokens()
    stated = _first(config, [key for key in spellings("block_size") if key != "dspark_block_size"], int)
    if stated:
        width = stated[1]
    elif drafts := explicit or proposed:
        width = drafts + idle_slots
    elif options.block_size:
        width = options.block_size
    elif "speculators_model_type" in config.raw:
        width = _SPECULATORS_BLOCK_SIZE
    else:
        raise config.refusal("it has no block_size. Give the trained one as speculative_config.block_size.")

    most = width - idle_slots
    layout = "anchor-first" if anchor_first else "fill-in"
    if most < 1 or (explicit is not None and not 1 <= explicit <= most):
        problem = f"block_size is {width}" if explicit is None else f"dspark_block_size is {explicit}"
        raise config.refusal(f"{problem}, but a block of {width} in the {layout} layout makes {most} drafts.")
    if explicit is None and proposed is not None and (proposed > most or proposed == width - 1 != most):
        logger.warning(
            "%s proposes %d tokens, but its block of %d makes %d in the %s layout. If few drafts are accepted, "
            "sample_from_anchor is probably wrong.",
            *(config.name, proposed, width, most, layout),
        )
    gamma = explicit or max(1, min(proposed or most, most))
    if options.block_size not in (None, width, gamma, options.max_draft_len):
        raise ConfigError(
            f"speculative_config.block_size is {options.block_size}, but {config.name} was trained with {width}. "
            "Remove it; max_draft_len sets the number of drafts."
        )
    return width, gamma


def _masks(config: DrafterConfig, layers: DecoderSpec) -> tuple[BlockMask, ...]:
    """A speculators export gets the mask that it was trained with; a flat config the one that vLLM serves it with."""
    if (non_causal := config.get("sliding_window_non_causal", bool)) is not None:
        return tuple(BlockMask(window is not None and not non_causal, True) for window in layers.windows)
    forced = _first(config, ["is_causal", "dflash_config.causal"], bool)
    kinds = config.get("layer_types", list) or [None] * layers.num_layers
    return tuple(BlockMask(forced[1] if forced else kind == "sliding_attention", False) for kind in kinds)


def _taps(
    config: DrafterConfig, options: DFlashDecodingConfig, layers: DecoderSpec, target: TargetSpec
) -> tuple[int, ...]:
    own = _own_ids(config, layers.num_layers, target.num_layers)
    if given := options.target_layer_ids:
        config.override("target_layer_ids", given, own and [index + own[2] - 1 for index in own[1]])
        return config.taps("speculative_config.target_layer_ids", given, 1, target)
    if own is None:
        raise config.refusal("it has no target_layer_ids. Give them as speculative_config.target_layer_ids.")
    return config.taps(*own, target)


def _own_ids(config: DrafterConfig, count: int, depth: int) -> tuple[str, list[int], int] | None:
    """The key, its ids, and what turns them into taps, for a drafter of `count` layers."""
    outputs = _first(config, [key for key in spellings("target_layer_ids") if config.layer_ids(key)], list)
    if taps := config.layer_ids(key := "aux_hidden_state_layer_ids"):
        config.agreed({key: [tap - 1 for tap in taps]} | dict([outputs] if outputs else []))
        return key, taps, 0
    if outputs:
        return *outputs, 1
    if "DFlashDraftModel" not in config.architectures or "speculators_model_type" in config.raw:
        return None
    spread = [round(1 + index * (depth - 4) / (count - 1)) for index in range(count)] if count > 1 else [depth // 2]
    return "z-lab's default for target_layer_ids", spread, 1


def _mask_token(config: DrafterConfig, options: DFlashDecodingConfig, layers: DecoderSpec) -> int:
    found = _first(config, spellings("mask_token_id"), int)
    return config.mask_token("mask_token_id", options.mask_token_id, found[1] if found else None, layers)
