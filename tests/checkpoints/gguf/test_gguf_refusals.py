"""GGUF files that cannot run are refused with the name of the key or the tensor at fault."""

import random
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from spec_exec import CheckpointError
from spec_exec.checkpoints.families import read_decoder_spec
from spec_exec.checkpoints.opening import open_checkpoint
from spec_exec.checkpoints.weights import Weights

from gguf_files import quantize, write_file, write_gguf
from tiny_models import write_model


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("original"), hidden_size=64, intermediate_size=96)


@pytest.fixture
def path(original, tmp_path):
    return write_gguf(original, tmp_path / "model.gguf", Type.Q4_0)


def ones(*shape):
    return quantize(np.ones(shape, "f4"), Type.F32), Type.F32


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.type": "adapter"}, "is a GGUF adapter.*PEFT"),
        ({"llama.expert_count": 8}, r"lacks the key llama\.expert_used_count"),
        ({"llama.block_count": None}, r"lacks the key llama\.block_count"),
        ({"llama.block_count": 3}, r"should have 3 layers, but lacks the tensor blk\.2\.attn_norm\.weight"),
        ({"llama.feed_forward_length": [96, 96]}, r"sets llama\.feed_forward_length to \[96 96\]"),
        ({"llama.attention.head_count": 0}, r"sets llama\.attention\.head_count to 0"),
        ({"llama.attention.head_count_kv": 4}, r"blk\.0\.attn_k\.weight as \[32, 64\].*implies \[64, 64\]"),
        ({"llama.attention.causal": False}, r"sets llama\.attention\.causal to False"),
        ({"llama.rope.scaling.type": "longrope"}, r"sets llama\.rope\.scaling\.type to longrope"),
        ({"llama.rope.dimension_count": 8}, r"sets llama\.rope\.dimension_count to 8"),
        ({"llama.logit_scale": 0.5}, r"sets llama\.logit_scale to 0\.5, which is not supported\. Use"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_on_opening(original, tmp_path, metadata, message):
    path = write_gguf(original, tmp_path / "model.gguf", metadata=metadata)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(str(path))


def test_a_shared_expert_of_no_width_changes_nothing(original, path, tmp_path):
    """Qwen3-Coder's files have such a key."""
    with_key = write_gguf(original, tmp_path / "key.gguf", metadata={"llama.expert_shared_feed_forward_length": 0})
    assert open_checkpoint(str(with_key)).config["hidden_size"] == open_checkpoint(str(path)).config["hidden_size"]


def test_a_file_takes_no_tag_and_is_no_adapter(path):
    with pytest.raises(CheckpointError, match="takes no tag"):
        open_checkpoint(f"{path}:Q4_0")
    with pytest.raises(CheckpointError, match="Name the folder that peft saved"):
        open_checkpoint(str(path), lora=str(path))


def test_another_architecture_is_refused_by_name(tmp_path):
    path = write_file(tmp_path / "model.gguf", {}, architecture="gemma2")
    with pytest.raises(CheckpointError, match=r"GGUF architecture gemma2, and only deepseek2, gemma3.*safetensors"):
        open_checkpoint(str(path))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"token_embd.weight": None}, r"lacks the tensor token_embd\.weight"),
        ({"output_norm.weight": None}, r"lacks the tensor output_norm\.weight.*its metadata"),
        ({"blk.1.ffn_up.weight": None}, r"lacks the tensor blk\.1\.ffn_up\.weight"),
        ({"blk.1.ffn_down.weight": ones(64, 64)}, r"blk\.1\.ffn_down\.weight as \[64, 64\], but its metadata implies"),
        ({"blk.2.ffn_norm.weight": ones(64)}, r"its metadata does not explain \(blk\.2\.ffn_norm\.weight\)"),
        ({"blk.0.attn_sinks.weight": ones(4)}, r"blk\.0\.attn_sinks\.weight, for which llama has no use"),
        ({"rope_factors_long.weight": ones(8)}, r"rope_factors_long\.weight, for which llama has no use"),
        ({"rope_freqs.weight": ones(5)}, r"8 positive numbers in rope_freqs\.weight"),
        ({"output.weight": (np.zeros((300, 84), "u1"), Type.Q2_K)}, r"output\.weight in the GGUF type Q2_K"),
        ({"blk.0.attn_q.bias": (np.zeros(68, "u1"), Type.Q8_0)}, r"blk\.0\.attn_q\.bias of type Q8_0 cannot be \[64\]"),
    ],
)
def test_a_tensor_that_is_missing_or_does_not_fit_is_named(make_llm, original, tmp_path, changes, message):
    def edit(tensors):
        tensors.update(changes)
        for name in (name for name, tensor in changes.items() if tensor is None):
            del tensors[name]

    with pytest.raises(CheckpointError, match=message):
        make_llm(write_gguf(original, tmp_path / "model.gguf", edit=edit))


def test_a_truncated_file_names_the_first_tensor_that_is_cut(path):
    content = path.read_bytes()
    tensors = [(each.name, each.data_offset + each.n_bytes) for each in gguf.GGUFReader(path).tensors]
    opened_before = Weights(open_checkpoint(str(path)))
    for name, end in tensors[::5]:
        path.write_bytes(content[: end - 1])
        with pytest.raises(CheckpointError, match=f"is truncated: its tensor {name} ends.*download it again"):
            open_checkpoint(str(path))
    path.write_bytes(content[:100])
    with pytest.raises(CheckpointError, match=r"truncated within its tensor output_norm\.weight"):
        opened_before.read_any("norm.weight")


def test_overlapping_tensors_are_named(path):
    reader = gguf.GGUFReader(path, "r+")
    reader.tensors[3].field.parts[-1][0] -= 32
    reader.data.flush()
    with pytest.raises(CheckpointError, match=f"{reader.tensors[3].name} overlaps"):
        open_checkpoint(str(path))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "truncated or damaged within its header"),
        (lambda content: content[:2000], "truncated or damaged within its header"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "is not a GGUF file"),
        (lambda content: content[:4] + struct.pack("<I", 1) + content[8:], "version 1"),
        (lambda content: content[:4] + struct.pack(">I", 3) + content[8:], "byte order"),
    ],
)
def test_a_file_that_is_not_what_it_says(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(str(path))


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.sampled(20)
def test_any_damage_to_a_header_is_harmless_or_refused(path, seed):
    content = path.read_bytes()
    header_bytes = gguf.GGUFReader(path).data_offset
    rng = random.Random(seed)
    num_refused = 0
    for _ in range(30):
        damaged = bytearray(content)
        damaged[rng.choice([rng.randrange(800), rng.randrange(header_bytes)])] = rng.choice(
            [0, 255, rng.randrange(256)]
        )
        path.write_bytes(damaged)
        try:
            checkpoint = open_checkpoint(str(path))
            read_decoder_spec(checkpoint)
            checkpoint.read_json("generation_config.json")
            checkpoint.load_tokenizer()
        except CheckpointError:
            num_refused += 1
    assert num_refused > 5
