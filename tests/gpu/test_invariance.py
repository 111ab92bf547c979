"""`batch_invariant`: on the Triton kernels, a request has the same bits however it is run."""

import random

import pytest
import torch

from spec_exec import ConfigError, SamplingParams

from attention_layer import Layer
from conformance import EVERY_MODE, MTP
from gpu_stand_ins import DEVICE, ON_GPU, slow_without_a_gpu
from tiny_models import EXPERTS, TARGET, self_drafting, write_model
from triton_proxy import DTYPES, Triton

pytest.importorskip("triton")
pytestmark = [pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

INVARIANT = {"device": DEVICE, "backend_kernels": "triton", "batch_invariant": True, "max_seq_len": 160}


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.sampled(2)
def test_attention_has_the_same_bits_in_any_chunk_whether_or_not_its_splits_have_their_own_programs(dtype, window):
    length = 700  # so that some splits have two blocks

    def layer_on(num_processors):
        kernels = Triton(dtype, num_processors, is_row_invariant=True)
        layer = Layer(kernels, heads=2, kv_heads=1, head_dim=128 if ON_GPU else 16, page_size=32, window=window)
        layer.qkv = torch.randn(1, length, layer.qkv.shape[2])
        layout = layer.layout([0] * length, list(range(length)))
        rotary = kernels.rotary(layout.positions, layer.inv_freq, 1.0)
        kernels.rope_and_cache(layer.qkv[0], rotary, layer.cache, layout, layer.norms)
        return layer

    whole = layer_on(num_processors=1).causal(630, length)
    split = layer_on(num_processors=100)
    for start, stop in (630, 631), (637, 645), (699, 700):
        assert torch.equal(split.causal(start, stop), whole[start - 630 : stop - 630])


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    experts = write_model(tmp_path_factory.mktemp("experts"), "qwen3_moe", num_experts=6, **EXPERTS)
    return [
        (experts, self_drafting(3, experts, draft_quantization="int4"), {}),
        (*EVERY_MODE["dspark"], {"kv_dtype": "fp8"}),
        (MTP, {"decoding_type": "MTP", "max_draft_len": 2}, {}),
        (TARGET, {"decoding_type": "SA", "max_draft_len": 4}, {"quantization": "int4"}),
    ]


@pytest.mark.parametrize("seed", slow_without_a_gpu(range(4)))
def test_tokens_and_logprobs_have_the_bits_of_plain_decoding_alone(make_llm, cases, seed):
    rng = random.Random(seed)
    model, speculation, shared = cases[seed]
    shared = INVARIANT | {"dtype": "bfloat16" if ON_GPU else "float16"} | shared
    cache = {"dtype": shared.pop("kv_dtype", "auto")}
    count, longest, max_tokens = (12, 110, 40) if ON_GPU else (2, 24, 4)
    prompts = [rng.choices(range(250), k=rng.randint(longest // 2, longest)) for _ in range(count)]
    params = [
        SamplingParams(max_tokens=max_tokens, temperature=rng.choice([0, 1.5]), seed=index, logprobs=2, ignore_eos=True)
        for index in range(count)
    ]

    alone = make_llm(model, max_batch_size=1, max_num_tokens=128, kv_cache_config=cache, **shared)
    llm = make_llm(
        model,
        speculative_config=speculation,
        max_batch_size=8,
        max_num_tokens=rng.choice([19, 70]),
        kv_cache_config=cache | {"tokens_per_block": rng.choice([4, 16])},
        **shared,
    )
    outputs = llm.generate(prompts, params)
    for output, expected in zip(outputs, alone.generate(prompts, params), strict=True):
        assert output.outputs[0].token_ids == expected.outputs[0].token_ids
        assert output.outputs[0].logprobs == expected.outputs[0].logprobs
    assert sum(output.outputs[0].speculative_decoding.total_draft_tokens for output in outputs) > 0 or seed == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend_kernels": "reference"}, "cannot be kept on the reference kernels"),
        ({"speculative_config": EVERY_MODE["eagle3-tree"].speculation}, "does not hold for a tree"),
    ],
)
def test_where_it_cannot_be_kept_it_is_refused(make_llm, options, message):
    with pytest.raises(ConfigError, match=message):
        make_llm(**INVARIANT | {"dtype": "float16"} | options)
