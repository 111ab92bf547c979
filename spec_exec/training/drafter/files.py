"""Reads a drafter's checkpoint into a `TrainableDrafter`, and gives the tensors with which to write one."""

from dataclasses import replace

import torch
from torch import Tensor

from spec_exec.checkpoints.drafters.block import BlockSpec, read_block_spec
from spec_exec.checkpoints.drafters.routing import DrafterKind, DSparkVariant, route
from spec_exec.checkpoints.layer_spec import GqaSpec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.target_spec import TargetSpec
from spec_exec.checkpoints.weights import Weights
from spec_exec.config.drafters import DFlashDecodingConfig
from spec_exec.errors import CheckpointError
from spec_exec.training.drafter.model import FrozenTables, TrainableDrafter

_TABLES = ("embed_tokens", "lm_head")
_CONFIDENCE_WEIGHT = "confidence_head.proj.weight"
_CONFIDENCE_BIAS = "confidence_head.proj.bias"


def read_spec(drafter: Checkpoint, target: Checkpoint, target_spec: TargetSpec) -> BlockSpec:
    """Describes a drafter as the engine does, from its config alone. It refuses one that cannot be trained here."""
    found = route(target, drafter)
    assert found is not None  # a drafter was named
    problem = None
    if found.kind not in (DrafterKind.DSPARK, DrafterKind.DFLASH):
        problem = f"it is a drafter of the kind {found.kind}, and not DSpark or DFlash"
    elif found.variant not in (None, DSparkVariant.QWEN3):
        problem = "its layers are not in Qwen3's style"
    elif drafter.quantisation() is not None:
        problem = f"it is quantised ({drafter.quantisation()})"
    elif drafter.find("mask_embedding.pt") is not None:
        problem = "it has a mask_embedding.pt"
    if problem is not None:
        raise _cannot_train(drafter, problem)

    spec = read_block_spec(found, DFlashDecodingConfig(speculative_model=drafter.name), target_spec)
    for feature, is_present in _untrainable_features(spec).items():
        if is_present:
            raise _cannot_train(drafter, f"it has {feature}")
    return spec


def _untrainable_features(spec: BlockSpec) -> dict[str, bool]:
    """Returns each thing that the engine runs and `TrainableDrafter` does not, with whether the drafter has it."""
    attention = spec.decoder.layers[0].attention
    assert isinstance(attention, GqaSpec)
    return {
        "DFlash2's convolutions": spec.convolution is not None,
        "DFlash2's candidate selector": spec.selector is not None,
        "an input_embedding_scale": spec.decoder.embedding_scale is not None,
        "an output_multiplier or logit_scale": spec.decoder.logit_scale is not None,
        "final_logit_softcapping": spec.decoder.logit_cap is not None,
        "attention sinks": attention.sinks,
        "an attention_value_scale": attention.value_scale != 1,
        "a partial_rotary_factor": 2 * len(attention.rope.inv_freq) < attention.head_dim,
    }


def _cannot_train(drafter: Checkpoint, problem: str) -> CheckpointError:
    return CheckpointError(f"init: {drafter.name} cannot be trained on, as {problem}. Leave init out.")


def target_tables(embedding: Tensor, head: Tensor, draft_token_ids: Tensor) -> FrozenTables:
    """Returns the tables of a drafter that has none of its own."""
    if len(draft_token_ids) == len(head):
        return FrozenTables(embedding, head, head, draft_token_ids)
    rows = head[draft_token_ids]
    return FrozenTables(embedding, rows, rows, draft_token_ids, stored=frozenset({"lm_head"}))


@torch.no_grad()
def load_drafter(checkpoint: Checkpoint, spec: BlockSpec, embedding: Tensor, head: Tensor) -> TrainableDrafter:
    """Returns a stored drafter. `embedding` and `head` are the target's, for the tables that it does not store."""
    weights = Weights(checkpoint)
    size = spec.draft_vocab_size
    hidden_size = spec.decoder.hidden_size
    draft_token_ids = torch.arange(size)
    if size < spec.decoder.vocab_size:
        draft_token_ids += weights.read_integers("d2t", size)
    tables = target_tables(embedding, head, draft_token_ids)
    tables = tables._replace(stored=frozenset(name for name in _TABLES if f"{name}.weight" in weights))
    if "embed_tokens" in tables.stored:
        tables = tables._replace(embedding=weights.read("embed_tokens.weight", len(embedding), hidden_size).clone())
    if "lm_head" in tables.stored:
        tables = tables._replace(head=weights.read("lm_head.weight", size, hidden_size).to(head.dtype, copy=True))

    has_confidence = spec.has_confidence and _CONFIDENCE_WEIGHT in weights
    drafter = TrainableDrafter(replace(spec, has_confidence=has_confidence), tables)
    for name, parameter in drafter.named_parameters():
        if name == _CONFIDENCE_BIAS and name not in weights:
            parameter.zero_()
        else:
            parameter.copy_(weights.read(name, *parameter.shape))
    weights.skip("verifier_", "d2t", "t2d")
    weights.check_all_read()
    return drafter


@torch.no_grad()
def set_tap_scales(drafter: TrainableDrafter, scales: Tensor) -> None:
    """Changes the scales at which `fc` reads the taps, and its weights to match, so that no result changes."""
    drafter.fc.weight *= drafter.tap_scales / scales
    drafter.tap_scales.copy_(scales)


def checkpoint_tensors(drafter: TrainableDrafter) -> dict[str, Tensor]:
    """Returns the tensors of `model.safetensors`. An engine borrows the tables that are left out from the target."""
    tables = drafter.tables
    floats = {name: parameter.detach() for name, parameter in drafter.named_parameters()}
    floats["fc.weight"] = floats["fc.weight"] * drafter.tap_scales
    if "lm_head" in tables.stored:
        floats["lm_head.weight"] = tables.head
    if "embed_tokens" in tables.stored:
        floats["embed_tokens.weight"] = tables.embedding
    tensors = {name: tensor.to("cpu", torch.bfloat16, copy=True) for name, tensor in floats.items()}

    vocab_size = len(tables.embedding)
    if len(tables.head) < vocab_size:
        token_ids = tables.draft_token_ids.cpu()
        tensors["d2t"] = token_ids - torch.arange(len(token_ids))
        tensors["t2d"] = torch.zeros(vocab_size, dtype=torch.bool).index_fill_(0, token_ids, True)
    return tensors
