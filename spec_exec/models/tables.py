"""A `CausalLM`'s embedding and head: which formats they take, and when the two are one table."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.kernels.formats import head_format
from spec_exec.models.layers.embedding import VocabParallelEmbedding
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.target import Target


class Tables(NamedTuple):
    """A language model's two tables, which may be the same one."""

    embedding: VocabParallelEmbedding
    head: VocabParallelEmbedding


TablesLoader = Callable[[WeightLoader, DecoderSpec], Tables]


def load_target_tables(load: WeightLoader, spec: DecoderSpec) -> Tables:
    """Loads a target's tables. Its embedding is never rounded: only a row is read for a token, so no time is saved."""
    embedding = _read(load.unquantised, spec, spec.embedding_name)
    head_load = replace(load, weight_format=head_format(load.weight_format))
    return Tables(embedding, load_head(head_load, spec, embedding))


def load_drafter_tables(load: WeightLoader, spec: DecoderSpec) -> Tables:
    """Loads a drafter's tables. If they are tied, it looks tokens up in its head, whatever format that has."""
    if spec.tied_embeddings and f"{spec.head_name}.weight" not in load.weights:
        table = _read(load, spec, spec.embedding_name)
        return Tables(embedding=table, head=table)
    embedding = _read(load.unquantised, spec, spec.embedding_name)
    return Tables(embedding, load_head(load, spec, embedding))


def borrow_tables(target: Target, load: WeightLoader, spec: DecoderSpec) -> Tables:
    """Returns the target's tables, for a drafter that is loaded from the target's own checkpoint."""
    load.weights.skip(f"{spec.embedding_name}.", f"{spec.head_name}.")
    return Tables(target.lend_embedding(), target.lend_head_as(load.weight_format))


def load_head(load: WeightLoader, spec: DecoderSpec, embedding: VocabParallelEmbedding) -> VocabParallelEmbedding:
    """Loads the head. A tied one is `embedding` itself, unless that holds floats which the loader would round."""
    # As in transformers, a stored head outranks a config that calls it tied.
    is_tied = spec.tied_embeddings and (
        f"{spec.head_name}.weight" not in load.weights or embedding.equals(load, spec.head_name)
    )
    if not is_tied:
        return _read(load, spec, spec.head_name)
    if load.weight_format.is_quantised and not embedding.is_stored_quantised:
        return _read(load, spec, spec.embedding_name)
    return embedding


def _read(load: WeightLoader, spec: DecoderSpec, name: str) -> VocabParallelEmbedding:
    return VocabParallelEmbedding.read(load, name, spec.vocab_size, spec.hidden_size)
