"""The `speculative_config` of each mode that loads a drafter. What is left unset comes from its checkpoint."""

import json
import logging
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from spec_exec.config.options import Location, Options, Unsupported
from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.errors import ConfigError

logger = logging.getLogger(__name__)

MarkovHeadType = Literal["vanilla", "gated", "rnn"]
LayerIds = Annotated[list[int], Field(min_length=1)]
"""Target layers whose outputs the drafter reads; -1 is the embedding."""


class SAEnhancerConfig(Options):
    """A repeat in the text of at least `threshold` tokens replaces the neural draft."""

    threshold: PositiveInt = 4
    enable_global_pool: bool = False


class NeuralDecodingConfig(DecodingBaseConfig):
    speculative_model: Location | None = None
    draft_quantization: Literal["auto", "none", "int8"] = "auto"
    sa_config: SAEnhancerConfig | None = None
    use_sa_spec: bool = False  # with the next, the older spelling of `sa_config`
    sa_spec_threshold: PositiveInt | None = None

    @property
    def enhancer(self) -> SAEnhancerConfig | None:
        if not self.use_sa_spec:
            return self.sa_config
        return SAEnhancerConfig(**{"threshold": self.sa_spec_threshold} if self.sa_spec_threshold else {})

    @model_validator(mode="after")
    def _check_enhancer(self) -> Self:
        if self.use_sa_spec and self.sa_config is not None:
            raise ConfigError("use_sa_spec: is the older spelling of sa_config; give only one of the two")
        if self.sa_spec_threshold is not None and not self.use_sa_spec:
            raise ConfigError("sa_spec_threshold: needs use_sa_spec: true; or write it as sa_config.threshold")
        return self


class DraftTargetDecodingConfig(NeuralDecodingConfig):
    """A smaller model with the same tokenizer drafts."""

    decoding_type: str = "Draft_Target"
    speculative_model: Location


class PARDDecodingConfig(NeuralDecodingConfig):
    """A small model that was trained to fill in masks drafts all positions in one pass."""

    decoding_type: str = "PARD"
    speculative_model: Location
    mask_token_id: NonNegativeInt | None = None


class DFlashDecodingConfig(NeuralDecodingConfig):
    """A few layers read the target's states, and draft a block in one pass."""

    decoding_type: str = "DFlash"
    mask_token_id: NonNegativeInt | None = None
    target_layer_ids: LayerIds | None = None
    sample_from_anchor: bool | None = None
    block_size: PositiveInt | None = None
    quarot: Literal["original"] | None = None  # the target is rotated, and the drafter has not been converted

    tuning_keys: ClassVar[frozenset[str]] = DecodingBaseConfig.tuning_keys | {"attention_backend"}


class DSparkDecodingConfig(DFlashDecodingConfig):
    """DFlash's block, with a light head that makes each draft depend on the one before."""

    decoding_type: str = "DSpark"
    markov_rank: NonNegativeInt | None = None
    markov_head_type: MarkovHeadType | None = None

    @field_validator("markov_head_type", mode="before")
    @classmethod
    def _lower_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value


class TreeDecodingConfig(NeuralDecodingConfig):
    """The base for modes that can draft a tree, `max_draft_len` deep and of `max_total_draft_tokens` nodes."""

    use_dynamic_tree: bool = False
    dynamic_tree_max_topK: Annotated[int, Field(ge=1, le=256)] | None = None

    @model_validator(mode="after")
    def _check_tree(self) -> Self:
        if self.use_dynamic_tree and self.dynamic_tree_max_topK is None:
            raise ConfigError("dynamic_tree_max_topK: is required with use_dynamic_tree; it is each node's children")
        return self


class Eagle3DecodingConfig(TreeDecodingConfig):
    """One layer reads three or more of the target's states, and drafts a token a pass."""

    decoding_type: str = "Eagle3"
    speculative_model: Location
    target_layer_ids: LayerIds | None = None
    norm_before_residual: bool | None = None
    eagle3_layers_to_capture: Annotated[set[int], Field(min_length=1)] | None = None  # the same, as a set
    eagle_choices: (
        Annotated[list[Annotated[list[NonNegativeInt], Field(min_length=1)]], Field(min_length=1, max_length=1024)]
        | None
    ) = None

    tuning_keys: ClassVar[frozenset[str]] = DecodingBaseConfig.tuning_keys | {
        *("eagle3_one_model", "greedy_sampling", "posterior_threshold", "num_eagle_layers", "max_non_leaves_per_layer")
    }
    unsupported: ClassVar[Mapping[str, Unsupported]] = {
        **NeuralDecodingConfig.unsupported,
        "eagle3_model_arch": Unsupported(("llama3",)),
    }

    @property
    def layer_ids(self) -> list[int] | None:
        return sorted(self.eagle3_layers_to_capture) if self.eagle3_layers_to_capture else self.target_layer_ids

    @field_validator("eagle_choices", mode="before")
    @classmethod
    def _from_text(cls, value: object) -> object:
        try:
            return json.loads(value) if isinstance(value, str) else value
        except ValueError:
            raise ValueError("should be a list of paths, such as [[0], [1], [0, 0]]") from None

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if self.target_layer_ids not in (None, self.layer_ids):
            raise ConfigError("eagle3_layers_to_capture: differs from target_layer_ids; give only one of the two")
        paths = self.eagle_choices or []
        if paths and self.use_dynamic_tree:
            raise ConfigError("eagle_choices: is a static tree, so it excludes use_dynamic_tree; remove one")
        for path in paths:
            if paths.count(path) > 1 or (path[:-1] and path[:-1] not in paths):
                raise ConfigError(f"eagle_choices: {path} is repeated, or its parent is missing; list each node once")
        return self


class EagleDecodingConfig(Eagle3DecodingConfig):
    """TensorRT-LLM's older name for Eagle3."""

    decoding_type: str = "Eagle"


class MTPDecodingConfig(TreeDecodingConfig):
    """The multi-token prediction layers that ship with the target draft."""

    decoding_type: str = "MTP"
    use_mtp_vanilla: bool = False
    use_relaxed_acceptance_for_thinking: bool = False
    relaxed_topk: PositiveInt = 1
    relaxed_delta: Annotated[float, Field(ge=0)] = 0.0
    begin_thinking_phase_token: NonNegativeInt = 128798  # DeepSeek-R1's
    end_thinking_phase_token: NonNegativeInt = 128799

    tuning_keys: ClassVar[frozenset[str]] = DecodingBaseConfig.tuning_keys | {"mtp_eagle_one_model"}

    def __init__(self, /, **given: Any) -> None:
        if (older := given.pop("num_nextn_predict_layers", None)) is not None:
            is_used = given.get("max_draft_len") is None
            effect = "is taken for max_draft_len" if is_used else "gives way to max_draft_len"
            logger.warning("num_nextn_predict_layers %s; the checkpoint says how many layers there are.", effect)
            given |= {"max_draft_len": older} if is_used else {}
        super().__init__(**given)

    @model_validator(mode="after")
    def _check_relaxed(self) -> Self:
        if self.use_relaxed_acceptance_for_thinking and self.use_dynamic_tree:
            raise ConfigError("use_relaxed_acceptance_for_thinking: needs a chain; remove it, or use_dynamic_tree")
        return self
