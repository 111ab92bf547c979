"""Every kind of layer gives the same bits in a fused pass, whether recorded, replayed or run once, as outside one."""

import zlib
from dataclasses import replace

import pytest
import torch

from spec_exec.checkpoints.layer_spec import (
    GqaSpec,
    HyperConnectionSpec,
    LayerSpec,
    MlaSpec,
    MlpSpec,
    MoeSpec,
    RopeSpec,
)
from spec_exec.checkpoints.sparse_spec import CompressorSpec, IndexerSpec, SharedKvSpec, SparseMlaSpec
from spec_exec.checkpoints.weights import ALL
from spec_exec.distributed.group import ALONE
from spec_exec.kernels import UNQUANTISED, AttentionLayout, Router, create_kernels
from spec_exec.kernels.combinations import Combination, Formula
from spec_exec.models.layers.decoder_layer import DecoderLayer
from spec_exec.models.layers.hyper_connections import HyperConnectionLayer, HyperHead
from spec_exec.models.layers.layer_pass import LayerPass
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.rotary import RotaryEmbedding

HIDDEN = 64
PAGE_SIZE = 16
PAGES = 4
WINDOW = 6

HEADS = {"num_attention_heads": 4, "head_dim": 16, "scale": 0.25, "rope": RopeSpec(tuple(0.5**i for i in range(8)))}
GQA = GqaSpec(num_key_value_heads=2, **HEADS)
MLA = MlaSpec(
    num_key_value_heads=4, q_lora_rank=32, kv_lora_rank=32, qk_nope_head_dim=16, v_head_dim=16, norm_eps=1e-6, **HEADS
)
INDEXER = IndexerSpec(num_heads=3, head_dim=24, top_k=5, rope=HEADS["rope"])
MLP = MlpSpec(96)
ROUTER = Router(top_k=2, num_groups=1, top_groups=1, sigmoid=False, bias=None, normalise=True, scale=1.5)
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 32, "router": ROUTER, "shared_expert_intermediate_size": 32}

DECODER_LAYERS = {
    "llama": LayerSpec(attention=GQA, mlp=MLP),
    "value norm": LayerSpec(attention=replace(GQA, qk_norm=True, value_norm=True), mlp=MLP),
    "value is key": LayerSpec(attention=replace(GQA, value_norm=True, value_is_key=True), mlp=MLP),
    "gelu": LayerSpec(attention=GQA, mlp=replace(MLP, activation="gelu_pytorch_tanh")),
    "output norms and scalar": LayerSpec(attention=GQA, mlp=MLP, output_norms=True, layer_scalar=True),
    "output gate": LayerSpec(attention=replace(GQA, output_gate=True), mlp=MLP),
    "latent attention and experts": LayerSpec(attention=MLA, mlp=MoeSpec(**EXPERTS)),
    "sparse latent attention": LayerSpec(attention=SparseMlaSpec(**vars(MLA), indexer=INDEXER), mlp=MLP),
    "shared expert gate": LayerSpec(attention=GQA, mlp=MoeSpec(shared_expert_gate=True, **EXPERTS)),
}
DEEPSEEK_V4 = LayerSpec(
    attention=SharedKvSpec(
        num_key_value_heads=1,
        q_lora_rank=32,
        o_groups=2,
        o_lora_rank=16,
        window=WINDOW,
        compressor=CompressorSpec(ratio=4, overlaps=True),
        indexer=INDEXER,
        **{**HEADS, "head_dim": 32},
    ),
    mlp=MoeSpec(activation=Combination(Formula.SWIGLU, 0.2), **EXPERTS),
    hyper_connections=HyperConnectionSpec(hc_mult=3, hc_sinkhorn_iters=3, hc_eps=1e-6),
)


class RandomWeights:
    """Stands in for a checkpoint: any name has a random tensor, of whatever shape is asked for."""

    def __contains__(self, name):
        return False

    def read(self, name, *shape, rows=ALL, columns=ALL):
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        return 0.2 * torch.randn(shape, generator=generator)[(rows, columns)[: len(shape)]]

    read_matrix = read_vector = read


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def load(request):
    kernels = create_kernels("cpu", request.param, 1)
    return WeightLoader(
        weights=RandomWeights(),
        kernels=kernels,
        group=ALONE,
        weight_format=UNQUANTISED,
        norm_eps=1e-6,
        norm_offset=1.0,
        vocab_size=8,
    )


def steps(width):
    """Yields one sequence's passes: a prompt too long to record, then three of one shape, each with a padding row."""
    generator = torch.Generator().manual_seed(0)
    pages = torch.randperm(PAGES, generator=generator)
    start = 0
    for count in (40, 4, 4, 4):
        live = torch.arange(count + 1) < count
        positions = torch.arange(start, start + count + 1) * live
        write_slots = pages[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        layout = AttentionLayout(pages[None], positions * 0, positions, write_slots.where(live, -1), positions + live)
        yield torch.randn(count + 1, width, generator=generator), layout
        start += count


def check_fused_equals_unfused(kernels, spec, run_layer, width):
    rope = RotaryEmbedding(kernels, [spec])

    def new_caches():
        return [kernels.allocate_kv(cache.shape, PAGES, PAGE_SIZE) for cache in spec.attention.caches(1)]

    def run(x, layout, caches):
        return run_layer(x, caches, LayerPass(kernels, rope, layout))

    fused_cache = new_caches()
    unfused_cache = new_caches()
    described = []

    def layers(x, layout):
        described.append(len(x))
        return (run(x, layout, fused_cache),)

    fused = kernels.fuse(layers)
    for x, layout in steps(width):
        assert torch.equal(fused(x, layout)[0], run(x, layout, unfused_cache))
    assert described == [41, 5]  # the last two passes were replayed


@pytest.mark.parametrize("spec", DECODER_LAYERS.values(), ids=DECODER_LAYERS)
def test_a_decoder_layer(load, spec):
    layer = DecoderLayer(load, "layer", spec, HIDDEN)
    check_fused_equals_unfused(load.kernels, spec, layer.run, HIDDEN)


def test_a_layer_with_hyper_connections(load):
    layer = HyperConnectionLayer(load, "layer", DEEPSEEK_V4, HIDDEN)
    head = HyperHead(load, "head", DEEPSEEK_V4.hyper_connections, HIDDEN)
    width = DEEPSEEK_V4.hyper_connections.hc_mult * HIDDEN
    check_fused_equals_unfused(load.kernels, DEEPSEEK_V4, lambda *inputs: head(layer.run(*inputs)), width)
