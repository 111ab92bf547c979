"""Eagle3 (Li et al., 2025): a decoder layer on top of the target's own hidden states drafts one token per pass.

The drafter's row at a position pairs a state there with the *next* token, and yields the token after that. For a
committed token, the state is a projection of the target's taps, usually a low, a middle and a high one. The target has
not run the anchor or the drafts, so from the anchor's position on, the drafter's previous output stands in:

    pass       ingest                  advance        advance
    position   ...   anchor - 1        anchor         anchor + 1
    state      ...   fc(taps)     .--> output    .--> output
    token      ...   anchor       |    draft 1   |    draft 2
    output           draft 1 -----'    draft 2 --'    draft 3

The next step ingests accepted drafts again, with the target's true states. The loop around these passes is in
common/autoregressive.py for a chain, and in common/dynamic_tree.py for a tree.
"""

import logging
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from spec_exec.checkpoints.drafters import quarot
from spec_exec.checkpoints.drafters.eagle import EagleSpec, read_eagle_spec
from spec_exec.checkpoints.drafters.routing import DrafterKind
from spec_exec.checkpoints.layer_spec import MatrixSpec
from spec_exec.config.drafters import FINAL_STATE, Eagle3DecodingConfig, EagleDecodingConfig
from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.errors import ConfigError
from spec_exec.kernels import AttentionLayout, KvCache
from spec_exec.models.batch import Batch
from spec_exec.models.layers.decoder_layer import DecoderLayer
from spec_exec.models.layers.layer_pass import LayerPass
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.rotary import RotaryEmbedding
from spec_exec.models.sizes import embedding_matrix
from spec_exec.modes import DraftBatch, Drafter, ModeNeeds, ModeSetup, SpecSampler, Target
from spec_exec.modes.common.autoregressive import AutoregressiveDrafter
from spec_exec.modes.common.dynamic_tree import DraftShape
from spec_exec.modes.common.neural import NeuralMode, load_tap_projection
from spec_exec.modes.common.vocabulary import DraftVocabulary

logger = logging.getLogger(__name__)

DEFAULT_DRAFT_LEN = 3  # for a checkpoint that does not say what it was trained for


class Eagle3Mode(NeuralMode):
    """The Eagle3 plug-in. It drafts a chain, or a dynamic tree."""

    config_class: ClassVar[type[DecodingBaseConfig]] = Eagle3DecodingConfig
    checkpoint_kind = DrafterKind.EAGLE3

    def __init__(self, config: Eagle3DecodingConfig, setup: ModeSetup) -> None:
        super().__init__(config, setup)
        eagle = read_eagle_spec(self.route, config, setup.spec)
        quarot.warn_if_rotated(setup.checkpoint, "speculative_config.quarot converts only DSpark and DFlash drafters.")
        self._eagle = eagle
        self._layer_ids_key = "eagle3_layers_to_capture" if config.eagle3_layers_to_capture else "target_layer_ids"

        if config.eagle_choices:
            self._shape = _static_tree(config, config.eagle_choices)
        else:
            windows = eagle.decoder.windows + setup.spec.windows
            self._shape = DraftShape.read(config, eagle.trained_len or DEFAULT_DRAFT_LEN, windows)

        self._plan = self.plan_drafter(eagle.decoder)
        weight_bytes = self._plan.weight_bytes(_matrices(eagle))
        self.needs = ModeNeeds(
            max_draft_len=self._shape.depth,
            max_total_draft_tokens=self._shape.nodes,
            tree=self._shape.is_tree,
            taps=eagle.taps,
            kv_layers=self._plan.kv_layers,
            draft_width=self._shape.cached_rows,
            lookahead=1,  # the row at a position holds the next token
            weight_bytes=weight_bytes,
        )

    def check_tensors(self) -> None:
        Eagle3Model(self._plan.open_shapes(), self._eagle)

    def load_drafter(self, target: Target, sampler: SpecSampler) -> Drafter[Any]:
        load = self._plan.open_weights()
        drafter = Eagle3Drafter(load, self._eagle, target, sampler)
        load.weights.skip("verifier_")  # the target's own tensors, which a speculators export may include
        load.weights.check_all_read()
        return self._shape.drafter(drafter)

    def describe(self) -> dict[str, Any]:
        return {"gamma": self._eagle.trained_len, "draft_vocab_size": self._eagle.draft_vocab_size}

    def alternatives(self) -> list[dict[str, Any]]:
        """Returns other readings of what exporters disagree on: how layers are counted, and a norm's default."""
        changes: list[dict[str, Any]] = []
        if not self._eagle.reads_final_state:
            for ids in self.neighbouring_layer_ids():
                if self._layer_ids_key == "eagle3_layers_to_capture" and FINAL_STATE in ids:
                    # Only the other key can name the embedding.
                    changes.append({"eagle3_layers_to_capture": None, "target_layer_ids": ids})
                else:
                    changes.append({self._layer_ids_key: ids})
        changes.append({"norm_before_residual": not self._eagle.norm_before_residual})
        return changes


class EagleMode(Eagle3Mode):
    """The plug-in for `decoding_type: Eagle`, which is only another name for Eagle3."""

    config_class = EagleDecodingConfig

    def __init__(self, config: EagleDecodingConfig, setup: ModeSetup) -> None:
        logger.warning("decoding_type Eagle is taken for Eagle3. EAGLE-1 and EAGLE-2 checkpoints do not load.")
        super().__init__(config, setup)


class Eagle3Drafter(AutoregressiveDrafter):
    """Eagle3's drafter. Ingesting and advancing are one fused pass each, between the embedding and the head."""

    def __init__(self, load: WeightLoader, eagle: EagleSpec, target: Target, sampler: SpecSampler) -> None:
        super().__init__(sampler)
        self.eagle = eagle
        self.target = target
        self.vocabulary = DraftVocabulary(load, target, eagle.decoder, eagle.draft_vocab_size)
        self.model = Eagle3Model(load, eagle)
        self._run_on_taps = load.kernels.fuse(self.model.run_on_taps)
        self._run_on_states = load.kernels.fuse(self.model.run_on_states)

    def ingest(self, batch: DraftBatch) -> Tensor:
        rows = Batch(batch.next_tokens(), batch.rows.layout)
        taps = batch.taps
        if self.eagle.reads_final_state:
            taps = (*taps[:-1], self.target.final_norm(taps[-1]))
        if self.eagle.has_fc:
            embedded = self.vocabulary.embed(rows.tokens)
            (hidden,) = self._run_on_taps(embedded, taps, rows.layout, batch.caches)
        else:
            hidden = self.advance(batch, rows, taps[0])
        return hidden[batch.last_rows]

    def advance(self, batch: DraftBatch, rows: Batch, hidden: Tensor) -> Tensor:
        embedded = self.vocabulary.embed(rows.tokens)
        (output,) = self._run_on_states(embedded, hidden, rows.layout, batch.caches)
        return output

    def logits(self, hidden: Tensor) -> Tensor:
        norm = None if self.eagle.norm_output else self.model.norm  # with `norm_output`, the pass has applied it
        return self.vocabulary.widen(self.vocabulary.logits(hidden, norm))


class Eagle3Model:
    """The drafter's weights between its embedding and its head. Its `run_` methods are made for `Kernels.fuse`."""

    def __init__(self, load: WeightLoader, eagle: EagleSpec) -> None:
        self.kernels = load.kernels
        self.eagle = eagle
        decoder = eagle.decoder
        size = decoder.hidden_size

        # The projection of the taps, with a norm on each or one over all.
        tap_size = eagle.target_hidden_size
        num_taps = len(eagle.taps)
        self.fc = load_tap_projection(load, eagle.taps, tap_size, size) if eagle.has_fc else None
        self.joined_norm = load.norm("input_norm", num_taps * tap_size) if eagle.norm_before_fc else None
        self.tap_norms = []
        if eagle.fc_norm:
            self.tap_norms = [load.norm(f"fc_norm.{index}", tap_size) for index in range(num_taps)]

        # The first layer attends over a token and a state side by side. Any further layers are ordinary ones.
        name = "midlayer" if "midlayer.hidden_norm.weight" in load.weights else "layers.0"
        self.first_layer = DecoderLayer(load, name, decoder.layers[0], size, in_features=2 * size)
        self.state_norm = load.norm(f"{name}.hidden_norm", size)
        self.further_layers = [
            DecoderLayer(load, f"layers.{index}", decoder.layers[index], size) for index in range(1, decoder.num_layers)
        ]
        self.rope = RotaryEmbedding(load.kernels, decoder.layers)
        self.norm = load.norm("norm", size)

    def run_on_taps(
        self, embedded: Tensor, taps: Sequence[Tensor], layout: AttentionLayout, caches: Sequence[KvCache]
    ) -> tuple[Tensor]:
        """Projects each row's taps into one state, and runs the layers on that."""
        assert self.fc is not None
        if self.tap_norms:
            taps = [self.kernels.rms_norm(tap, norm) for tap, norm in zip(taps, self.tap_norms, strict=True)]
        states = self.fc(self.kernels.concat(taps), norm=self.joined_norm)
        return self.run_on_states(embedded, states, layout, caches)

    def run_on_states(
        self, embedded: Tensor, states: Tensor, layout: AttentionLayout, caches: Sequence[KvCache]
    ) -> tuple[Tensor]:
        """Runs the layers on each row's token and state, and returns its next state. All are `[rows, hidden]`."""
        shared = LayerPass(self.kernels, self.rope, layout)

        assert self.first_layer.attention_norm is not None
        normed_tokens = self.kernels.rms_norm(embedded, self.first_layer.attention_norm)
        normed_states = self.kernels.rms_norm(states, self.state_norm)
        pairs = self.kernels.concat([normed_tokens, normed_states])
        residual = normed_states if self.eagle.norm_before_residual else states
        x = self.first_layer.attend(pairs, caches[:1], shared, norm=None, residual=residual)
        x = self.first_layer.feed_forward(x)

        for layer, cache in zip(self.further_layers, caches[1:], strict=True):
            x = layer.run(x, [cache], shared)
        if self.eagle.norm_output:
            x = self.kernels.rms_norm(x, self.norm)
        return (x,)


def _matrices(eagle: EagleSpec) -> list[MatrixSpec]:
    """Returns the drafter's matrices, with the tables that it may turn out to borrow."""
    decoder = eagle.decoder
    size = decoder.hidden_size
    fc = MatrixSpec("fc", size * len(eagle.taps) * eagle.target_hidden_size)
    head = MatrixSpec("lm_head", size * eagle.draft_vocab_size)

    # The first layer's input is twice as wide as an ordinary layer's, so its QKV projection counts once more.
    first_layer = decoder.layers[0].matrices("layers.0", size)
    qkv = [matrix for matrix in first_layer if matrix.name.endswith(("q_proj", "k_proj", "v_proj"))]
    return [embedding_matrix(decoder), fc, *qkv, *decoder.layer_matrices(), head]


def _static_tree(config: Eagle3DecodingConfig, paths: Sequence[Sequence[int]]) -> DraftShape:
    """Returns the shape for `eagle_choices`: a chain of one draft per node, as in TensorRT-LLM's one-model path."""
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
    return DraftShape(depth=len(paths), nodes=len(paths))
