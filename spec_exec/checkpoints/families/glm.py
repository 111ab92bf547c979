"""GLM-4.5: DeepSeek-V3's experts and MTP modules, with grouped-query attention that rotates part of each head."""

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.families.common import Config, read_gqa, read_partial_rope
from spec_exec.checkpoints.families.deepseek_v3 import read_moe_decoder


def read_glm4_moe(config: Config) -> DecoderSpec:
    rope = read_partial_rope(config)
    attention = read_gqa(config, qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm, rope=rope)
    return read_moe_decoder(config, attention)
