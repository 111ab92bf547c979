"""`WeightSizes`: predicts the memory that matrices will take once they are loaded, without fetching any of them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.layer_spec import MatrixSpec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.kernels import UNQUANTISED, WeightFormat
from spec_exec.kernels.formats import head_format

_MATRICES_IN_FLIGHT = 5  # an MLP's three, and the copy in which its gate and its up projection are joined


@dataclass(frozen=True, kw_only=True)
class WeightSizes:
    """The sizes of one checkpoint's matrices, on each of the ranks that share them."""

    checkpoint: Checkpoint
    dtype: torch.dtype  # of the matrices that stay floats
    weight_format: WeightFormat  # to which floats are rounded
    ranks: int = 1

    def held_bytes(self, matrices: Iterable[MatrixSpec]) -> int:
        """Returns the memory that these matrices take."""
        total = 0
        for matrix in matrices:
            copies = self.ranks if matrix.is_replicated else 1
            total += copies * matrix.count * self._bytes_of_one(matrix)
        return total // self.ranks

    def target_bytes(self, spec: DecoderSpec) -> int:
        """Returns the size of a `CausalLM` whose tables come from `load_target_tables`."""
        total = self.held_bytes([embedding_matrix(spec), *spec.layer_matrices()])
        is_rounded = self.weight_format.is_quantised and not self._is_stored_quantised(spec.embedding_name)
        if is_rounded or not spec.tied_embeddings:
            total += self._target_head_bytes(spec)
        return total

    def drafter_bytes(self, spec: DecoderSpec) -> int:
        """Returns the size of a `CausalLM` whose tables come from `load_drafter_tables`."""
        tables = [_head_matrix(spec)]
        if not spec.tied_embeddings:
            tables.append(embedding_matrix(spec))
        return self.held_bytes([*tables, *spec.layer_matrices()])

    def borrower_bytes(self, spec: DecoderSpec) -> int:
        """Returns the size of a `CausalLM` whose tables come from `borrow_tables`. A rounded head is a copy."""
        matrices = spec.layer_matrices()
        head = _head_matrix(spec)
        if self.weight_format.is_quantised and not self._is_stored_quantised(head.name):
            matrices.append(head)
        return self.held_bytes(matrices)

    def streamed_bytes(self, spec: DecoderSpec) -> int:
        """Returns how much of a target one token's pass reads: neither the embedding, nor the experts that it skips."""
        layers = sum(matrix.active_count * self._bytes_of_one(matrix) for matrix in spec.layer_matrices())
        return layers + self._target_head_bytes(spec)

    def loading_bytes(self, spec: DecoderSpec) -> int:
        """Returns the most memory that is taken by matrices which have been read, and have yet to be packed.

        The tables do not count. They are loaded first, in the room that the layers will fill.
        """

        def unpacked_bytes(matrix: MatrixSpec) -> int:
            bytes_per_weight = 1 if self._is_stored_quantised(matrix.name) else spec.dtype.itemsize
            return matrix.num_weights * bytes_per_weight

        return _MATRICES_IN_FLIGHT * max(unpacked_bytes(matrix) for matrix in spec.layer_matrices())

    def _target_head_bytes(self, spec: DecoderSpec) -> int:
        head_sizes = replace(self, weight_format=head_format(self.weight_format))
        return head_sizes.held_bytes([_head_matrix(spec)])

    def _is_stored_quantised(self, module: str) -> bool:
        return self.checkpoint.stored_format(module).is_quantised

    def _bytes_of_one(self, matrix: MatrixSpec) -> int:
        stored_format = self.checkpoint.stored_format(matrix.name)
        if stored_format.is_quantised:
            held_format = UNQUANTISED if matrix.is_transposed else stored_format
        else:
            held_format = self.weight_format if matrix.may_be_rounded else UNQUANTISED
        return held_format.weight_bytes(matrix.num_weights, self.dtype)


def embedding_matrix(spec: DecoderSpec, name: str | None = None) -> MatrixSpec:
    """Describes an embedding that is held as it is stored."""
    return MatrixSpec(name or spec.embedding_name, spec.vocab_size * spec.hidden_size, may_be_rounded=False)


def _head_matrix(spec: DecoderSpec) -> MatrixSpec:
    name = spec.embedding_name if spec.tied_embeddings else spec.head_name
    return MatrixSpec(name, spec.vocab_size * spec.hidden_size)
