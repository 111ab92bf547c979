"""Mistral, which is Llama with a sliding window and no biases, and its relatives Ministral and Mixtral."""

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.families.common import (
    Config,
    check_router,
    read_decoder,
    read_gqa,
    read_windows,
    ungrouped_router,
)
from spec_exec.checkpoints.layer_spec import LayerNames, LayerSpec, MlpSpec, MoeSpec, QueryGrowth


def read_mistral(config: Config) -> DecoderSpec:
    return _with_windows(config, LayerSpec(attention=read_gqa(config), mlp=MlpSpec(config.intermediate_size)))


def read_ministral3(config: Config) -> DecoderSpec:
    decoder = read_mistral(config)
    rope = config.rope_parameters
    growth = QueryGrowth(rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"], decoder.max_positions)
    return decoder.with_layers(layer.with_attention(query_growth=growth) for layer in decoder.layers)


def read_mixtral(config: Config) -> DecoderSpec:
    router = ungrouped_router(config.num_experts_per_tok, normalise=True)
    check_router(router, config.num_local_experts)
    moe = MoeSpec(
        num_experts=config.num_local_experts,
        moe_intermediate_size=config.intermediate_size,
        router=router,
        projections=("w1", "w3", "w2"),
    )
    layer = LayerSpec(attention=read_gqa(config), mlp=moe, names=LayerNames(mlp="block_sparse_moe"))
    return _with_windows(config, layer)


def _with_windows(config: Config, layer: LayerSpec) -> DecoderSpec:
    return read_decoder(config, [layer.with_attention(window=window) for window in read_windows(config)])
