"""A transformers model as a target. Each slot has a cache of the model's own, outside the pages."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from spec_exec.checkpoints.target_spec import TargetSpec
from spec_exec.errors import CheckpointError
from spec_exec.kernels import Kernels, KvCache
from spec_exec.models.batch import Batch
from spec_exec.models.layers.parallel import VocabParallelEmbedding
from spec_exec.models.target import Forward, Target
from spec_exec.models.transformers.decoder import Decoder, History
from spec_exec.models.transformers.trials import Trials

_FINAL_NORMS = ("norm", "final_layernorm", "final_layer_norm", "ln_f", "norm_f")


class TransformersTarget(Target):
    kv_layers = ()
    supports_prefix_reuse = False

    def __init__(self, model: Any, name: str, spec: TargetSpec, kernels: Kernels) -> None:
        self.vocab_size = spec.vocab_size
        self.hidden_size = spec.hidden_size
        self._spec = spec
        self._kernels = kernels
        self._histories: dict[int, History] = {}  # by slot
        self._last_pass: list[tuple[History, slice]] = []
        self._tables = WeakValueDictionary[
            tuple[object, bool], VocabParallelEmbedding
        ]()  # for as long as a drafter holds them
        try:
            with torch.inference_mode():
                self._decoder = Decoder(model, spec.num_layers)
                trials = Trials(self._decoder, spec.vocab_size)
                trials.check_decoding()
                self._output_size = trials.whole.shape[1]
                self.why_no_rollback = trials.why_no_rollback()
                if not trials.takes_several_tokens:
                    self._decoder.piece_len = 1
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise CheckpointError(f"{name} cannot be decoded step by step: {error}. Use another model.") from error

    def forward(self, batch: Batch, caches: Sequence[KvCache], taps: Sequence[int] = ()) -> Forward:
        assert batch.slots is not None
        assert batch.anchors is not None
        widths = self._output_size, *[self._spec.streams * self.hidden_size] * len(taps)
        hidden, *tapped = outputs = [
            batch.tokens.new_zeros(len(batch.tokens), width, dtype=torch.float32) for width in widths
        ]
        self._last_pass = []
        layout = batch.layout
        for sequence, (slot, anchor) in enumerate(zip(batch.slots.tolist(), batch.anchors.tolist(), strict=True)):
            if not (own := (batch.live & (layout.sequence == sequence)).nonzero()[:, 0].tolist()):
                continue
            rows = slice(own[0], own[-1] + 1)
            start = int(layout.positions[own[0]])
            history = self._histories.setdefault(slot, History())
            if start != history.length:
                raise RuntimeError(f"slot {slot} has cached {history.length} positions, and cannot go on from {start}")
            num_drafts = None if self.why_no_rollback else max(0, start + len(own) - 1 - anchor)
            results = self._decoder.run(batch.tokens[rows], history, num_drafts, taps)
            for output, states in zip(outputs, results, strict=True):
                output[rows] = states
            self._last_pass.append((history, rows))
        return Forward(hidden, tuple(tapped))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._decoder.logits(hidden).to(hidden.device).contiguous()

    def commit(self, batch: Batch, kept: Tensor) -> None:
        is_kept = kept.tolist()
        passed = self._last_pass
        self._last_pass = []
        for history, rows in passed:
            self._decoder.forget(history, is_kept[rows].count(False))

    def release(self, slot: int) -> None:
        self._histories.pop(slot, None)

    def final_norm(self, hidden: Tensor) -> Tensor:
        body = self._decoder.body
        norm = getattr(body, next(name for name in _FINAL_NORMS if hasattr(body, name)))
        normed: Tensor = norm(hidden.to(self._decoder.device, self._kernels.dtype))
        return normed.to(hidden)

    def lend_embedding(self) -> VocabParallelEmbedding:
        return self._table(self._decoder.model.get_input_embeddings(), int8=False)

    def lend_head(self, int8: bool) -> VocabParallelEmbedding:
        return self._table(self._decoder.model.get_output_embeddings(), int8)

    def move_kv(self, caches: Sequence[KvCache], sources: Tensor, destinations: Tensor) -> None:
        raise NotImplementedError("its plan refuses trees")

    def _table(self, module: Any, int8: bool) -> VocabParallelEmbedding:
        """A copy in the kernels' layout, made once for tied tables."""
        from accelerate.utils import align_module_device

        key = module if module.weight.is_meta else module.weight.data_ptr(), int8
        if (table := self._tables.get(key)) is None:
            with align_module_device(module):
                rows = module.weight.to(self._kernels.device)
                table = self._tables[key] = VocabParallelEmbedding(rows, self.vocab_size, self._kernels, int8=int8)
        return table
