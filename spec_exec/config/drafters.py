"""The `speculative_config` classes of the modes that load a drafter. What is left unset comes from its checkpoint."""

import json
import logging
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from spec_exec.config.options import Location, Options, Unsupported, normalise_format_name
from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.errors import ConfigError

logger = logging.getLogger(__name__)

MarkovHeadType = Literal["vanilla", "gated", "rnn"]
LayerIds = Annotated[list[int], Field(min_length=1)]
"""The target layers whose outputs the drafter reads; -1 is the embedding."""
FINAL_STATE = -1
"""The id in `eagle3_layers_to_capture` of the target's state after its final norm, as in TensorRT-LLM."""


class SAEnhancerConfig(Options):
    """The options of SA beside a neural drafter. A repeat of at least `threshold` tokens replaces the neural draft."""

    threshold: PositiveInt = 4
    enable_global_pool: bool = False


class NeuralDecodingConfig(DecodingBaseConfig):
    """The options that every mode with a drafter's checkpoint has."""

    speculative_model: Location | None = None  # unset for a drafter that ships in the target's own files
    # Any other name says what the drafter's checkpoint is in already, which start-up checks.
    draft_quantization: Literal["auto", "none", "int8", "int4"] | str = "auto"
    sa_config: SAEnhancerConfig | None = None  # if it is left out, see `welcomes_lookup`; a given None means off
    # These two are the older spelling of `sa_config`.
    use_sa_spec: bool = False
    sa_spec_threshold: PositiveInt | None = None

    @property
    def enhancer(self) -> SAEnhancerConfig | None:
        """The `sa_config`, in whichever spelling it was given."""
        if not self.use_sa_spec:
            return self.sa_config
        if self.sa_spec_threshold is None:
            return SAEnhancerConfig()
        return SAEnhancerConfig(threshold=self.sa_spec_threshold)

    @property
    def welcomes_lookup(self) -> bool:
        """Whether lookup may join this drafter unasked, because it could change nothing but the speed.

        Without the planner, accept lengths are the drafter's own, and comparable with published ones. Under rejection
        sampling, other drafts give a seed other tokens. The acceptance cut-off would count lookup's drafts too.
        """
        has_decided = bool({"sa_config", "use_sa_spec"} & self.model_fields_set)
        has_cut_off = self.acceptance_rate_window_size > 0
        return self.plans_every_draft and not has_decided and not has_cut_off

    @field_validator("draft_quantization", mode="before")
    @classmethod
    def _normalise_format(cls, value: object) -> object:
        return normalise_format_name(value)

    @model_validator(mode="after")
    def _check_enhancer(self) -> Self:
        if self.use_sa_spec and self.sa_config is not None:
            raise ConfigError("use_sa_spec: is the older spelling of sa_config; give only one of the two")
        if self.sa_spec_threshold is not None and not self.use_sa_spec:
            raise ConfigError("sa_spec_threshold: needs use_sa_spec: true; or write it as sa_config.threshold")
        return self


class DraftTargetDecodingConfig(NeuralDecodingConfig):
    """The options of Draft_Target, whose drafter is a smaller model with the same tokenizer, or `self`."""

    decoding_type: str = "Draft_Target"
    speculative_model: Location


class PARDDecodingConfig(NeuralDecodingConfig):
    """The options of PARD, whose drafter is a small model that fills in masks, and so drafts a chain in one pass."""

    decoding_type: str = "PARD"
    speculative_model: Location
    mask_token_id: NonNegativeInt | None = None


class DFlashDecodingConfig(NeuralDecodingConfig):
    """The options of DFlash, whose drafter is a few layers that read the target's states and draft a block at once."""

    decoding_type: str = "DFlash"
    mask_token_id: NonNegativeInt | None = None
    target_layer_ids: LayerIds | None = None
    sample_from_anchor: bool | None = None  # whether the anchor's own row of the block yields the first draft
    block_size: PositiveInt | None = None  # for a checkpoint that does not state it
    # Multiplies the rows of the embedding. Exporters disagree on whether a drafter for Gemma takes that model's scale.
    input_embedding_scale: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    # Says that the target is rotated by QuaRot and the drafter is not, so that the drafter is converted as it loads.
    quarot: Literal["original"] | None = None

    tuning_keys: ClassVar[frozenset[str]] = DecodingBaseConfig.tuning_keys | {"attention_backend"}


class DSparkDecodingConfig(DFlashDecodingConfig):
    """The options of DSpark: DFlash's block, with a light Markov head that conditions each draft on the one before."""

    decoding_type: str = "DSpark"
    markov_rank: NonNegativeInt | None = None  # 0 turns the head off
    markov_head_type: MarkovHeadType | None = None

    @field_validator("markov_head_type", mode="before")
    @classmethod
    def _lower_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value


class TreeDecodingConfig(NeuralDecodingConfig):
    """The options of the modes that can draft a tree, `max_draft_len` deep and of `max_total_draft_tokens` nodes."""

    use_dynamic_tree: bool = False
    # The nodes that are expanded at each level, and the children of each.
    dynamic_tree_max_topK: Annotated[int, Field(ge=1, le=256)] | None = None

    @property
    def welcomes_lookup(self) -> bool:
        """Lookup drafts a chain, which would take the place of a tree that was asked for."""
        return super().welcomes_lookup and not self.use_dynamic_tree

    @model_validator(mode="after")
    def _check_tree(self) -> Self:
        if self.use_dynamic_tree and self.dynamic_tree_max_topK is None:
            raise ConfigError("dynamic_tree_max_topK: is required with use_dynamic_tree; it is each node's children")
        return self


_TreePath = Annotated[list[NonNegativeInt], Field(min_length=1)]
"""A node of a static tree, as the child that is taken at each level from the root."""


class Eagle3DecodingConfig(TreeDecodingConfig):
    """The options of Eagle3, whose drafter is one layer that reads three or more target states, a pass per draft."""

    decoding_type: str = "Eagle3"
    speculative_model: Location
    target_layer_ids: LayerIds | None = None
    norm_before_residual: bool | None = None
    # It is `target_layer_ids` as a set, except that -1 is `FINAL_STATE`.
    eagle3_layers_to_capture: Annotated[set[int], Field(min_length=1)] | None = None
    eagle_choices: Annotated[list[_TreePath], Field(min_length=1, max_length=1024)] | None = None  # a static tree

    tuning_keys: ClassVar[frozenset[str]] = DecodingBaseConfig.tuning_keys | {
        "eagle3_one_model",
        "greedy_sampling",
        "max_non_leaves_per_layer",
        "num_eagle_layers",
        "posterior_threshold",
    }
    unsupported: ClassVar[Mapping[str, Unsupported]] = {
        **NeuralDecodingConfig.unsupported,
        "eagle3_model_arch": Unsupported(neutral=("llama3",), remedy="only Llama-style drafters load; remove it"),
    }

    @property
    def layer_ids(self) -> list[int] | None:
        """The target layers to read, in whichever spelling they were given."""
        if self.eagle3_layers_to_capture:
            return sorted(self.eagle3_layers_to_capture)
        return self.target_layer_ids

    @property
    def captures_final_state(self) -> bool:
        """Whether a -1 among `layer_ids` means the state after the target's final norm, rather than the embedding."""
        return FINAL_STATE in (self.eagle3_layers_to_capture or ())

    @field_validator("eagle_choices", mode="before")
    @classmethod
    def _parse_json(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        try:
            return json.loads(value)
        except ValueError:
            raise ValueError("should be a list of paths, such as [[0], [1], [0, 0]]") from None

    @model_validator(mode="after")
    def _check_layer_ids(self) -> Self:
        differs = self.target_layer_ids != self.layer_ids or self.captures_final_state
        if self.target_layer_ids is not None and differs:
            raise ConfigError("eagle3_layers_to_capture: differs from target_layer_ids; give only one of the two")
        return self

    @model_validator(mode="after")
    def _check_static_tree(self) -> Self:
        paths = self.eagle_choices or []
        if paths and self.use_dynamic_tree:
            raise ConfigError("eagle_choices: is a static tree, so it excludes use_dynamic_tree; remove one")
        for path in paths:
            is_repeated = paths.count(path) > 1
            lacks_parent = len(path) > 1 and path[:-1] not in paths
            if is_repeated or lacks_parent:
                raise ConfigError(f"eagle_choices: {path} is repeated, or its parent is missing; list each node once")
        return self


class EagleDecodingConfig(Eagle3DecodingConfig):
    """The options of Eagle3, under TensorRT-LLM's older name."""

    decoding_type: str = "Eagle"


class MTPDecodingConfig(TreeDecodingConfig):
    """The options of MTP, whose drafter is the multi-token prediction layers that ship with the target."""

    decoding_type: str = "MTP"
    use_mtp_vanilla: bool = False  # each depth gets its own layer and cache, in place of one layer run repeatedly

    # Relaxed acceptance changes the output. Between the two marker tokens, a greedy request keeps a draft that is
    # among the target's best `relaxed_topk`, if its probability is within `relaxed_delta` of the best.
    use_relaxed_acceptance_for_thinking: bool = False
    relaxed_topk: PositiveInt = 1
    relaxed_delta: Annotated[float, Field(ge=0)] = 0.0
    begin_thinking_phase_token: NonNegativeInt = 128798  # the defaults are DeepSeek-R1's markers
    end_thinking_phase_token: NonNegativeInt = 128799

    aliases: ClassVar[Mapping[str, str]] = {
        **DecodingBaseConfig.aliases,
        "BEGIN_THINKING_PHASE_TOKEN": "begin_thinking_phase_token",
        "END_THINKING_PHASE_TOKEN": "end_thinking_phase_token",
    }
    tuning_keys: ClassVar[frozenset[str]] = DecodingBaseConfig.tuning_keys | {
        "mtp_eagle_one_model",
        "num_nextn_predict_layers_from_model_config",
    }

    def __init__(self, /, **given: Any) -> None:
        older_draft_len = given.pop("num_nextn_predict_layers", None)  # the older name of `max_draft_len`
        if older_draft_len is not None:
            if given.get("max_draft_len") is None:
                given["max_draft_len"] = older_draft_len
                effect = "is taken for max_draft_len"
            else:
                effect = "gives way to max_draft_len"
            logger.warning("num_nextn_predict_layers %s; the checkpoint says how many layers there are.", effect)
        super().__init__(**given)

    @property
    def welcomes_lookup(self) -> bool:
        """Under relaxed acceptance the drafts shape the output, so lookup would change it."""
        return super().welcomes_lookup and not self.use_relaxed_acceptance_for_thinking

    @model_validator(mode="after")
    def _check_relaxed(self) -> Self:
        if self.use_relaxed_acceptance_for_thinking and self.use_dynamic_tree:
            raise ConfigError("use_relaxed_acceptance_for_thinking: needs a chain; remove it, or use_dynamic_tree")
        return self
