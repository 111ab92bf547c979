"""Tiny models whose matrices come in any in-memory form, with no file format in between.

Each has a *twin*: an ordinary float32 checkpoint of the weights that its codes stand for.
"""

import shutil
import zlib
from contextlib import contextmanager
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from spec_exec.checkpoints import opening
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.stored import StoredTensor
from spec_exec.kernels.formats import UNQUANTISED
from spec_exec.kernels.rounding import round_matrix, search_scales

from random_matrices import FORMS, random_matrix
from tiny_models import DEEPSEEK, EXPERTS, write_model

# Rows have several groups, and many end in a short one.
_SIZES = {"hidden_size": 160, "intermediate_size": 288, "moe_intermediate_size": 80, "vocab_size": 301}
FAMILIES = {
    "dense": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True} | _SIZES),
    "moe": ("qwen3_moe", EXPERTS | {"num_experts": 5, "head_dim": 16} | _SIZES),
    "mla": ("deepseek_v3", DEEPSEEK | {"n_routed_experts": 6, "q_lora_rank": 40, "kv_lora_rank": 64} | _SIZES),
}
MIXED = "mixed"  # the projections of a layer differ in their forms, and some are floats
_MATRICES = {}  # by the checkpoint's folder, and then by key


class FormCheckpoint(Checkpoint):
    """A checkpoint that hands out the matrices that `quantise` made for its folder, if there are any."""

    @property
    def matrices(self):
        return _MATRICES.get(Path(self.name), {})

    def quantisation(self):
        return "test forms" if self.matrices else super().quantisation()

    def stored_format(self, module):
        for key in (f"{module}.weight", f"model.{module}.weight"):
            if key in self.matrices:
                return self.matrices[key].format
        return UNQUANTISED if self.matrices else super().stored_format(module)

    def tensors(self):
        tensors = super().tensors()
        for key, matrix in self.matrices.items():
            tensors[key] = StoredTensor(tuple(matrix.shape), lambda matrix=matrix: matrix)
        return tensors


@contextmanager
def opening_forms():
    """Within it, an `LLM` opens the folders of `quantise` as quantised checkpoints."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opening, "Checkpoint", FormCheckpoint)
        yield


def quantise(source, folder, convert):
    """Returns a quantised copy of `source`, and its twin. `convert(key, weight)` gives a matrix, or None for floats."""
    tensors = load_file(source / "model.safetensors")
    matrices = {}
    for key, weight in tensors.items():
        is_router = key.endswith(".gate.weight")
        if key.endswith(".weight") and weight.dim() == 2 and not is_router:
            matrix = convert(key, weight)
            if matrix is not None:
                matrices[key] = matrix

    quantised = shutil.copytree(source, folder / "quantised")
    twin = shutil.copytree(source, folder / "twin")
    _MATRICES[quantised] = matrices
    widened = {key: matrix.dequantise() for key, matrix in matrices.items()}
    save_file(tensors | widened, twin / "model.safetensors", metadata={"format": "pt"})
    return quantised, twin


def write_random(folder, family, form, **config):
    """Returns a random model of one of `FAMILIES` and its twin. `form` is one of `FORMS`, `MIXED`, or `form(key)`."""
    model_type, sizes = FAMILIES[family]
    source = write_model(folder / "source", model_type, **sizes | config)

    def convert(key, weight):
        own_form = form(key) if callable(form) else _mixed_form(key) if form == MIXED else form
        return own_form and random_matrix(own_form, *weight.shape, seed=zlib.crc32(key.encode()))

    return quantise(source, folder, convert)


def round_trained(source, folder, weight_format):
    """Returns a trained model with all its matrices stored in `weight_format`, and its twin."""
    return quantise(source, folder, lambda _, weight: round_matrix(weight, weight_format, search_scales))


def _mixed_form(key):
    """Draws a form for each projection of each layer. The experts of a layer are alike, as in real files."""
    before, _, after = key.partition(".experts.")
    choices = (*FORMS, None)
    return choices[zlib.crc32((before + after.lstrip("0123456789")).encode()) % len(choices)]
