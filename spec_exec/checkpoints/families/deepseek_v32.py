"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3, in which an indexer chooses the positions that each row attends to."""

from dataclasses import replace

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.families.common import Config, read_decoder, read_indexer
from spec_exec.checkpoints.families.deepseek_v3 import read_mla, read_moe
from spec_exec.checkpoints.layer_spec import LayerSpec, MlpSpec
from spec_exec.checkpoints.sparse_spec import SparseMlaSpec


def read_deepseek_v32(config: Config) -> DecoderSpec:
    return _read_decoder(config, ["full"] * config.num_hidden_layers, is_indexer_interleaved=False)


def read_glm_moe_dsa(config: Config) -> DecoderSpec:
    """Returns GLM-5. From 5.2 on, most layers have no indexer, and share the choice of the last one that has."""
    indexer_types = config.indexer_types
    if len(indexer_types) < config.num_hidden_layers or not set(indexer_types) <= {"full", "shared"}:
        raise ValueError(f"indexer_types must say full or shared for each of the {config.num_hidden_layers} layers.")
    if indexer_types[0] != "full":
        raise ValueError("indexer_types must start with a full indexer.")
    is_interleaved = getattr(config, "indexer_rope_interleave", True)
    return _read_decoder(config, indexer_types, is_indexer_interleaved=is_interleaved)


def _read_decoder(config: Config, indexer_types: list[str], *, is_indexer_interleaved: bool) -> DecoderSpec:
    if not config.q_lora_rank:
        raise ValueError("q_lora_rank is not set, and the indexer reads the queries' latent.")
    mla = read_mla(config, interleaved=getattr(config, "rope_interleave", True))
    indexer = read_indexer(config, replace(mla.rope, interleaved=is_indexer_interleaved))
    attentions = {
        "full": SparseMlaSpec(**vars(mla), indexer=indexer),
        "shared": SparseMlaSpec(**vars(mla), indexer=None),
    }
    dense = MlpSpec(config.intermediate_size)
    experts = read_moe(config)
    layers = []
    for index in range(config.num_hidden_layers):
        mlp = dense if config.mlp_layer_types[index] == "dense" else experts
        layers.append(LayerSpec(attention=attentions[indexer_types[index]], mlp=mlp))
    return read_decoder(config, layers, mtp_layer=LayerSpec(attention=attentions["full"], mlp=experts))
