"""The options of `spec-exec train`. docs/training.md describes each."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from spec_exec.config.options import Location, Options

SHAPE_OPTIONS = ("kind", "num_layers", "block_size", "draft_vocab_size")
_ANSWER_OPTIONS = ("dataset", "num_prompts", "max_tokens", "temperature", "chat_template_kwargs")


class TrainArgs(Options):
    """What to train a drafter for, on what, and for how long. A size that is `None` is chosen for the target."""

    target: Location
    out: Location
    llm_options: dict[str, Any] = Field(default_factory=dict)  # for loading the target, as `LLM` takes them

    # The data.
    dataset: Location | None = None  # without one, the target writes its own prompts
    answers_from: Location | None = None  # an earlier run's folder, whose answers are used and no more written
    num_prompts: PositiveInt | None = None
    max_tokens: Annotated[int, Field(ge=8)] | None = None  # of one answer
    temperature: NonNegativeFloat = 0.0
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    seed: Annotated[int, Field(ge=0, lt=1 << 31)] = 0

    # The drafter.
    init: Location | None = None  # a drafter to start from, which also decides the four options after this one
    kind: Literal["dspark", "dflash"] | None = None
    num_layers: Annotated[int, Field(ge=1, le=16)] | None = None
    block_size: Annotated[int, Field(ge=1, le=32)] | None = None
    draft_vocab_size: PositiveInt | None = None

    # The budget.
    minutes: PositiveFloat = 30
    steps: NonNegativeInt | None = None  # if given, training takes this many steps however long they are
    cache_gb: NonNegativeFloat | None = None  # of disk, for hidden states
    learning_rate: PositiveFloat | None = None
    anchors_per_step: Annotated[int, Field(ge=16)] | None = None  # on each rank

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        given_sizes = [name for name in SHAPE_OPTIONS if getattr(self, name) is not None]
        if self.init is not None and given_sizes:
            raise ValueError(f"{given_sizes[0]}: the drafter given as init decides that; remove one of the two")
        given_for_answers = [name for name in _ANSWER_OPTIONS if getattr(self, name)]
        if self.answers_from is not None and given_for_answers:
            raise ValueError(f"{given_for_answers[0]}: has no effect with answers_from; remove one of the two")
        if self.llm_options.get("speculative_config") is not None:
            raise ValueError("speculative_config: has no effect on training; remove it, or give the drafter as init")
        if self.llm_options.get("tensor_parallel_size", 1) != 1:
            raise ValueError("tensor_parallel_size: the target has to fit on one device; for more, use torchrun")
        return self
