"""Eagle3 (Li et al., 2025): a layer pairs the target's states at one position with the token at the next."""

import logging
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from spec_exec.checkpoints.drafters import quarot
from spec_exec.checkpoints.drafters.eagle import EagleSpec, read_eagle_spec
from spec_exec.checkpoints.drafters.routing import DrafterKind
from spec_exec.config.drafters import Eagle3DecodingConfig, EagleDecodingConfig
from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.errors import ConfigError
from spec_exec.models.batch import Batch
from spec_exec.models.layers.decoder_layer import DecoderLayer
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.rotary import RotaryEmbedding
from spec_exec.models.target import Target
from spec_exec.modes.common.autoregressive import AutoregressiveDrafter
from spec_exec.modes.common.dynamic_tree import DraftShape
from spec_exec.modes.common.neural import NeuralMode, load_tap_projection
from spec_exec.modes.common.vocabulary import DraftVocabulary
from spec_exec.modes.interface import DraftBatch, Drafter, ModeNeeds, ModeSetup
from spec_exec.samplers import SpecSampler

logger = logging.getLogger(__name__)

DEFAULT_DRAFT_LEN = 3


class Eagle3Mode(NeuralMode):
    config_class: ClassVar[type[DecodingBaseConfig]] = Eagle3DecodingConfig
    checkpoint_kind = DrafterKind.EAGLE3

    def __init__(self, config: Eagle3DecodingConfig, setup: ModeSetup) -> None:
        super().__init__(config, setup)
        self._eagle = eagle = read_eagle_spec(self.route, config, setup.spec)
        quarot.warn_if_rotated(setup.checkpoint, "speculative_config.quarot converts only DSpark and DFlash drafters.")
        self._ids_key = "eagle3_layers_to_capture" if config.eagle3_layers_to_capture else "target_layer_ids"
        spec = eagle.layers
        size = eagle.layers.hidden_size
        if config.eagle_choices:
            self._shape = _static_tree(config, config.eagle_choices)
        else:
            self._shape = DraftShape.read(
                config, eagle.trained_len or DEFAULT_DRAFT_LEN, spec.windows + setup.spec.windows
            )
        self._plan = self.plan_drafter(spec)
        first = spec.layers[0].attention  # its input is two states wide
        doubled = (first.num_attention_heads + 2 * first.num_key_value_heads) * first.head_dim
        ends = size * (len(eagle.taps) * eagle.target_hidden_size + doubled + eagle.draft_vocab_size)
        matrices = ends + spec.layer_parameters
        self.needs = ModeNeeds(
            max_draft_len=self._shape.depth,
            max_total_draft_tokens=self._shape.nodes,
            tree=self._shape.is_tree,
            taps=eagle.taps,
            kv_layers=self._plan.kv_layers,
            draft_width=self._shape.cached_rows,
            lookahead=1,
            weight_bytes=self._plan.weight_bytes(matrices=matrices, table_rows=spec.vocab_size),
        )

    def load_drafter(self, target: Target, sampler: SpecSampler) -> Drafter[Any]:
        load = self._plan.open_weights()
        drafter = Eagle3Drafter(load, self._eagle, target, sampler)
        load.weights.skip("verifier_")
        load.weights.check_all_read()
        return self._shape.drafter(drafter)

    def describe(self) -> dict[str, Any]:
        return {"gamma": self._eagle.trained_len, "draft_vocab_size": self._eagle.draft_vocab_size}

    def alternatives(self) -> list[dict[str, Any]]:
        shifts = [{self._ids_key: ids} for ids in self.neighbouring_layer_ids() if self._eagle.has_fc]
        return [*shifts, {"norm_before_residual": not self._eagle.norm_before_residual}]  # exporters' defaults differ


class EagleMode(Eagle3Mode):
    config_class = EagleDecodingConfig

    def __init__(self, config: EagleDecodingConfig, setup: ModeSetup) -> None:
        logger.warning("decoding_type Eagle is taken for Eagle3. EAGLE-1 and EAGLE-2 checkpoints do not load.")
        super().__init__(config, setup)


def _static_tree(config: Eagle3DecodingConfig, paths: Sequence[Sequence[int]]) -> DraftShape:
    """As in TensorRT-LLM's one-model path, it becomes a chain over as many drafts as the tree has nodes."""
    if config.max_total_draft_tokens not in (None, len(paths)):
        raise ConfigError(
            f"speculative_config.max_total_draft_tokens is {config.max_total_draft_tokens}, but eagle_choices has "
            f"{len(paths)} nodes. Remove it."
        )
    logger.warning(
        "eagle_choices is deprecated, and runs as a chain of %d drafts whatever max_draft_len says. For a tree, "
        "set use_dynamic_tree.",
        len(paths),
    )
    return DraftShape(len(paths), len(paths))


class Eagle3Drafter(AutoregressiveDrafter):
    shift = 1

    def __init__(self, load: WeightLoader, eagle: EagleSpec, target: Target, sampler: SpecSampler) -> None:
        super().__init__(sampler)
        spec = eagle.layers
        size = eagle.layers.hidden_size
        tap_size = eagle.target_hidden_size
        count = len(eagle.taps)
        self.kernels = load.kernels
        self.eagle = eagle
        self.target = target
        self.rope = RotaryEmbedding(load.kernels, spec.layers)
        self.fc = load_tap_projection(load, eagle.taps, tap_size, size) if eagle.has_fc else None
        self.joined_norm = load.norm("input_norm", count * tap_size) if eagle.norm_before_fc else None
        self.tap_norms = [load.norm(f"fc_norm.{index}", tap_size) for index in range(count) if eagle.fc_norm]
        self.vocabulary = DraftVocabulary(load, target, spec, eagle.draft_vocab_size)

        name = "midlayer" if "midlayer.hidden_norm.weight" in load.weights else "layers.0"
        self.first = DecoderLayer(load, name, spec.layers[0], size, in_features=2 * size)
        self.feature_norm = load.norm(f"{name}.hidden_norm", size)
        self.further_layers = [
            DecoderLayer(load, f"layers.{index}", spec.layers[index], size) for index in range(1, spec.num_layers)
        ]
        self.norm = load.norm("norm", size)

    def ingest(self, batch: DraftBatch) -> Tensor:
        rows = Batch(batch.next_tokens(), batch.rows.layout)
        return self.advance(batch, rows, self._features(batch.taps))[batch.last_rows]

    def logits(self, hidden: Tensor) -> Tensor:
        norm = None if self.eagle.norm_output else self.norm
        return self.vocabulary.widen(self.vocabulary.logits(hidden, norm))

    def advance(self, batch: DraftBatch, rows: Batch, hidden: Tensor) -> Tensor:
        kernels = self.kernels
        layout = rows.layout
        first = self.first
        rotaries = self.rope(layout)
        normed = kernels.rms_norm(hidden, self.feature_norm)
        joined = torch.cat([kernels.rms_norm(self.vocabulary.embed(rows.tokens), first.attention_norm), normed], dim=1)
        residual = normed if self.eagle.norm_before_residual else hidden
        x = first.attend(joined, rotaries[0], batch.caches[0], layout, norm=None, residual=residual)
        x = first.feed_forward(x)
        for layer, rotary, cache in zip(self.further_layers, rotaries[1:], batch.caches[1:], strict=True):
            x = layer(x, rotary, cache, layout)
        return kernels.rms_norm(x, self.norm) if self.eagle.norm_output else x

    def _features(self, taps: Sequence[Tensor]) -> Tensor:
        if self.fc is None:
            return self.target.final_norm(taps[0])
        normed = [self.kernels.rms_norm(tap, norm) for tap, norm in zip(taps, self.tap_norms, strict=False)]
        return self.fc(torch.cat(normed or list(taps), dim=1), norm=self.joined_norm)
