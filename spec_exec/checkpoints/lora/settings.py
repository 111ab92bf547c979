"""`LoraSettings`: what an adapter_config.json says of how the adapter changes its base model."""

import math
import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, PositiveInt, ValidationError

from spec_exec.checkpoints.files import ModelFiles
from spec_exec.errors import CheckpointError

ADAPTER_CONFIG = "adapter_config.json"

# Any other key is refused if it is set, since it may belong to a variant of LoRA with different maths.
_KEYS_WITHOUT_EFFECT = frozenset(
    {
        # These choose the modules, which the adapter's tensors name anyway.
        "bias",
        "ensure_weight_tying",
        "exclude_modules",
        "layers_pattern",
        "layers_to_transform",
        "modules_to_save",
        "target_modules",
        # These concern training, or belong to a variant that another key turns on.
        "astra_config",
        "corda_config",
        "eva_config",
        "loftq_config",
        "lora_dropout",
        "lora_ga_config",
        "megatron_core",
        "qalora_group_size",
        # These are for peft's own use. It corrects fan_in_fan_out for each module, by that module's kind.
        "auto_mapping",
        "fan_in_fan_out",
        "inference_mode",
        "peft_version",
        "runtime_config",
    }
)
_ALLOWED_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    # The other ways to initialise, such as PiSSA, OLoRA and LoftQ, alter the base model's weights too.
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
}


class LoraSettings(BaseModel, frozen=True, allow_inf_nan=False):
    """The keys of an adapter_config.json that are honoured, with peft's names and defaults."""

    base_model_name_or_path: str | None = None
    revision: str | None = None  # of the base model
    r: PositiveInt = 8  # the rank
    lora_alpha: float = 8
    # The ranks and alphas of some modules, by regular expressions for the ends of their names.
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False

    @classmethod
    def read(cls, files: ModelFiles) -> Self:
        """Reads an adapter's config. It refuses any setting that would need other maths than `Update` has."""
        config = files.read_json(ADAPTER_CONFIG)
        if config is None:
            raise files.missing_error(ADAPTER_CONFIG, "Name a LoRA adapter that peft has saved.")
        refused = _refused_keys(config)
        if refused:
            key = refused[0]
            raise CheckpointError(
                f"The adapter {files.name} has {key}: {config.get(key)!r:.80}, which cannot be merged here. "
                "Merge it with peft's merge_and_unload, and name the saved model."
            )
        try:
            return cls.model_validate(config)
        except ValidationError as error:
            problem = error.errors()[0]
            raise CheckpointError(
                f"The {ADAPTER_CONFIG} of {files.name} has a bad {problem['loc'][0]}: {problem['msg']}. Repair it."
            ) from None

    def rank(self, module: str) -> int:
        """Returns the rank of a module's update. `module` is its full name in the base model."""
        return int(_first_match(self.rank_pattern, module, default=self.r))

    def scaling(self, module: str) -> float:
        """Returns the factor by which a module's update is multiplied."""
        alpha = _first_match(self.alpha_pattern, module, default=self.lora_alpha)
        rank = self.rank(module)
        return alpha / math.sqrt(rank) if self.use_rslora else alpha / rank


def _refused_keys(config: dict[str, Any]) -> list[str]:
    bad_values = [key for key, allowed in _ALLOWED_VALUES.items() if config.get(key) not in allowed]
    known = _KEYS_WITHOUT_EFFECT | _ALLOWED_VALUES.keys() | LoraSettings.model_fields.keys()
    unknown = [key for key, value in config.items() if value and key not in known]
    return bad_values + unknown


def _first_match(patterns: Mapping[re.Pattern[str], float] | None, module: str, default: float) -> float:
    """Returns the value of the first pattern that matches a module's whole name, or all of it after some dot."""
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern.pattern})", module):
            return value
    return default
