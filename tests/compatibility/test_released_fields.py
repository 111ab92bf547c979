"""A plug-in's `setup.spec` has more fields for a native target than its declared type, and they stay readable."""

import pytest

from spec_exec.checkpoints.families import read_decoder_spec
from spec_exec.modes import Checkpoint

from tiny_models import DATA

# As release 0.1.0 reads these two checkpoints.
RELEASED = {
    "num_heads": (4, 4),
    "num_kv_heads": (2, 4),
    "head_dim": (32, 8),
    "intermediate_size": (96, 96),
    "attention_scale": (0.1767766952966369, 0.2041241452319315),
    "rope_scale": (1.0, 1.0),
    "rope_interleaved": (False, True),
    "qk_norm": (True, False),
    "qkv_bias": (False, False),
    "output_bias": (False, False),
    "mlp_bias": (False, False),
}


@pytest.mark.parametrize(
    ("index", "name", "second_frequency"),
    [(0, "target", 0.5085274577140808), (1, "mtp-deepseek-v3", 0.10000000149011612)],
)
def test_the_whole_model_fields_keep_their_values(index, name, second_frequency):
    spec = read_decoder_spec(Checkpoint(str(DATA / name)))
    assert {field: getattr(spec, field) for field in RELEASED} == {field: row[index] for field, row in RELEASED.items()}
    assert (spec.rope_inv_freq[:2].tolist(), spec.window(0)) == ([1.0, second_frequency], None)
