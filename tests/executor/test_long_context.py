"""Speculation at the far end of a long context, with and without the prefix cache."""

import random

import pytest
import torch
from transformers import DynamicCache
from transformers.models.mistral.modeling_mistral import apply_rotary_pos_emb

from spec_exec import SamplingParams

from tiny_models import oracle, self_drafting, write_model

NEW, WINDOW = 24, 64
NARROW = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # older releases know no other name
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("positions", "window"), [(131_072, WINDOW), (8192, None), pytest.param(131_072, None, marks=pytest.mark.slow)]
)
def test_a_one_layer_model_speculates_at_its_last_positions(make_llm, tmp_path, positions, window):
    model = write_model(tmp_path, "mistral", max_position_embeddings=positions, sliding_window=window, **NARROW)
    options = {"dtype": "float32", "max_num_tokens": 8192, "max_batch_size": 1}
    llm, rng = make_llm(model, speculative_config=self_drafting(4, model), **options), random.Random(0)
    reference, first = oracle(model), rng.choices(range(300), k=positions - NEW)
    for hit in 0, 0.99, 0.5:
        shared = int(hit * len(first))
        prompt = first[:shared] + rng.choices(range(300), k=len(first) - shared) if hit else first
        result = llm.generate(prompt, SamplingParams(max_tokens=NEW, ignore_eos=True))
        output = result.outputs[0]
        has_left_window = window and hit == 0.5  # so long ago that its pages have been used again
        assert result.cached_tokens == (0 if has_left_window else shared // 32 * 32)
        assert output.speculative_decoding.acceptance_rate == 1
        assert output.token_ids == continuation(reference, prompt + output.token_ids[:-1])


@torch.inference_mode()
def continuation(model, tokens):
    """Transformers' last choices. One layer's keys need no attention, so only the rows that are asked for get any."""
    body, tokens, cache = model.model, torch.tensor([tokens]), DynamicCache()
    attention, x = body.layers[0].self_attn, body.layers[0].input_layernorm(body.embed_tokens(tokens[:, :-NEW]))
    keys, values = attention.k_proj(x)[:, None], attention.v_proj(x)[:, None]
    cache.update(apply_rotary_pos_emb(keys, keys, *body.rotary_emb(x, torch.arange(x.shape[1])[None]))[0], values, 0)
    return model(tokens[:, -NEW:], past_key_values=cache).logits[0].argmax(-1).tolist()
