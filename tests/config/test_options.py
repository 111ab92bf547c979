import dataclasses
import enum
import math
from typing import ClassVar

import pydantic
import pytest
import torch

from spec_exec import AutoDecodingConfig, ConfigError, LlmArgs, SADecodingConfig, SamplingParams
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.config.yaml_file import read_options
from spec_exec.modes.registry import choose_mode

from tiny_models import PROMPTS, TARGET


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": math.nan}, "temperature: should be a finite number"),
        ({"temperature": -1}, "temperature: should be greater than or equal to 0, but is -1"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": -1}, "top_k"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"seed": 2**64}, "seed"),
        ({"stop": ["a", ""]}, "stop: an empty string"),
        ({"stop": 3}, "stop: should be"),
        ({"n": 2}, "n: greedy decoding"),
        ({"temprature": 1}, "did you mean temperature"),
        ({"use_beam_search": True}, "use_beam_search: True is not supported"),
        ({"repetition_penalty": 0}, "repetition_penalty: should be greater"),
        ({"min_tokens": 40}, "min_tokens: 40 is above max_tokens"),
        ({"best_of": 2}, "best_of: greedy decoding"),
        ({"guided_decoding": {"regex": "a", "json_object": True}}, "give one of them, not 2"),
    ],
)
def test_bad_sampling_params(options, message):
    with pytest.raises(ConfigError, match=message):
        SamplingParams(**options)
    with pytest.raises(ConfigError, match=message):
        setattr(SamplingParams(), *next(iter(options.items())))


def test_neutral_values_of_unsupported_options_pass():
    assert SamplingParams(length_penalty=1.0, top_p_decay=None, top_p_min=0, use_beam_search=False) == SamplingParams()


@pytest.mark.parametrize(
    ("options", "is_greedy"),
    [
        ({}, True),
        ({"seed": 1}, True),
        ({"min_p": 0}, True),
        ({"temperature": 0, "top_k": 5}, True),
        ({"temperature": 1, "top_k": 1}, True),
        ({"temperature": 1, "top_p": 0}, True),
        ({"temperature": 1, "min_p": 1}, True),
        ({"top_k": 0}, False),
        ({"top_p": 0.9}, False),
        ({"min_p": 0.1}, False),
    ],
)
def test_what_counts_as_greedy(options, is_greedy):
    assert SamplingParams(**options).is_greedy == is_greedy


def test_all_problems_are_reported_together():
    with pytest.raises(ConfigError) as raised:
        LlmArgs(
            model="m", max_batch_sise=4, pipeline_parallel_size=2, kv_cache_config={"max_token": 1, "dtype": "int4"}
        )
    assert sorted(str(raised.value).splitlines()) == [
        "kv_cache_config.dtype: should be 'auto' or 'fp8', but is 'int4'",
        "kv_cache_config.max_token: unknown option; did you mean max_tokens?",
        "max_batch_sise: unknown option; did you mean max_batch_size?",
        "pipeline_parallel_size: 2 is not supported; set it to 1, and spread the model with tensor_parallel_size",
    ]


def test_tuning_keys_get_one_notice_and_null_is_the_default(caplog):
    args = LlmArgs(model="m", attn_backend="x", moe_config={}, max_batch_size=None, dtype=torch.float16)
    assert (args.max_batch_size, args.dtype) == (64, "float16")
    assert caplog.messages == ["These TensorRT-LLM tuning options have no effect here: attn_backend, moe_config."]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"decoding_type": "Medusa"}, "no installed mode is called Medusa; choose from AUTO, DFlash, DSpark, .*, SA"),
        ({"decoding_type": "Draft_Target"}, "speculative_config.speculative_model: is required"),
        ({"decoding_type": "SA", "speculative_model": TARGET}, "has no draft model"),
        ({"decoding_type": "SA", "max_draft_len": 0}, "max_draft_len"),
        ({"decoding_type": "SA", "max_matching_ngram_size": 0}, "or -1 for no limit"),
        ({"decoding_type": "SA", "max_matching_ngram_size": 65, "enable_global_pool": True}, "allows 64"),
        ({"decoding_type": "SA", "global_pool_size": 100}, "needs enable_global_pool"),
        ({"global_pool_size": 2}, "cannot hold a batch"),
        ({"max_draft_len": 2, "draft_len_schedule": {1: 3}}, "3 is above max_draft_len"),
        ({"max_concurrency": 2, "draft_len_schedule": {1: 3}}, "only one of the two"),
        ({"speculative_model": "a", "speculative_model_dir": "b"}, "given twice"),
        ("SA", "speculative_config: should be a config object or a mapping"),
    ],
)
def test_bad_speculative_configs(make_llm, config, message):
    with pytest.raises(ConfigError, match=message):
        make_llm(speculative_config=config)


@pytest.mark.parametrize(
    ("config", "decoding_type"),
    [
        ({}, "SA"),
        (AutoDecodingConfig(), "SA"),
        (AutoDecodingConfig(speculative_model=TARGET), "Draft_Target"),
        ({"speculative_model_dir": TARGET}, "Draft_Target"),
        ({"decoding_type": "DraftTarget", "speculative_model": TARGET}, "Draft_Target"),
        ({"decoding_type": "ngram"}, "NGram"),
    ],
)
def test_the_mode_that_a_config_picks(config, decoding_type):
    assert choose_mode(config, Checkpoint(str(TARGET))).config.decoding_type == decoding_type


def test_a_schedule_key_is_an_inclusive_upper_bound():
    config = SADecodingConfig(draft_len_schedule={"8": 2, "4": 3})
    assert [config.draft_len_at(size, 3) for size in (1, 4, 5, 8, 9)] == [3, 3, 2, 2, 0]
    assert [SADecodingConfig(max_concurrency=2).draft_len_at(size, 3) for size in (2, 3)] == [3, 0]


def test_the_config_objects_of_tensorrt_llm_are_accepted(make_llm):
    """That package needs a GPU, so these classes copy the shape of its own."""

    class Foreign(pydantic.BaseModel):
        __module__ = "tensorrt_llm.llmapi.llm_args"

    class Policy(enum.StrEnum):
        __module__ = Foreign.__module__
        GUARANTEED_NO_EVICT = "GUARANTEED_NO_EVICT"
        STATIC_BATCH = "STATIC_BATCH"

    class DraftTarget(Foreign):
        decoding_type: ClassVar[str] = "Draft_Target"
        max_draft_len: int | None = None
        max_total_draft_tokens: int | None = None
        speculative_model_dir: str | None = None
        something_new: bool = False

    class KvCache(Foreign):
        enable_block_reuse: bool = True
        free_gpu_memory_fraction: float = 0.9

    class Scheduler(Foreign):
        capacity_scheduler_policy: Policy = Policy.GUARANTEED_NO_EVICT

    @dataclasses.dataclass
    class Params:
        __module__ = "tensorrt_llm.sampling_params"
        max_tokens: int = 32
        logprobs: int | None = None
        _stop_word_ids: list | None = None

    llm = make_llm(
        speculative_config=DraftTarget(max_draft_len=3, max_total_draft_tokens=3, speculative_model_dir=str(TARGET)),
        kv_cache_config=KvCache(enable_block_reuse=False),
        scheduler_config=Scheduler(capacity_scheduler_policy=Policy.STATIC_BATCH),
    )
    assert not llm.args.kv_cache_config.enable_block_reuse
    assert llm.args.scheduler_config.capacity_scheduler_policy == "STATIC_BATCH"
    output = llm.generate(PROMPTS[0], Params(max_tokens=9)).outputs[0]
    assert (llm.args.speculative_config.max_draft_len, output.length) == (3, 9)
    assert output.speculative_decoding.acceptance_rate == 1
    with pytest.raises(ConfigError, match="something_new"):
        make_llm(speculative_config=DraftTarget(speculative_model_dir=str(TARGET), something_new=True))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_save_it(tmp_path, encoding):
    path = tmp_path / "options.yaml"
    path.write_bytes('# café\r\nmax_batch_size: "8"\r\nkv_cache_config:\r\n  max_tokens: 99\r\n'.encode(encoding))
    args = LlmArgs(model="m", **read_options(path))
    assert (args.max_batch_size, args.kv_cache_config.max_tokens) == (8, 99)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"- a", "holds a list"),
        (b"a: 1\na: 2", "line 2.*a is repeated"),
        (b"a:\n\tb: 1", "line 2"),
        (b"a: !!python/name:os.system", "not valid YAML"),
        (b"a: caf\xe9", "Save it as UTF-8"),
    ],
)
def test_bad_yaml(tmp_path, content, message):
    (tmp_path / "options.yaml").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        read_options(tmp_path / "options.yaml")


@pytest.mark.parametrize("key", ["moe_expert_parallel_size", "moe_tensor_parallel_size"])
@pytest.mark.parametrize(("size", "kept"), [(2, 2), (-1, -1), (0, None), (-2, None)])
def test_an_impossible_size_for_experts_gets_a_notice(caplog, key, size, kept):
    assert getattr(LlmArgs(model="any", **{key: size}), key) == kept
    assert (f"{key} has no effect, since {size} is no size" in caplog.text) == (kept is None)


@pytest.mark.parametrize(("key", "value"), [("n", 3), ("min_tokens", 40), ("stop", ""), ("top_p", 2)])
def test_a_refused_assignment_changes_nothing(key, value):
    params = SamplingParams(seed=1)
    with pytest.raises(ConfigError, match=key):
        setattr(params, key, value)
    assert params == SamplingParams(seed=1)
    assert params.model_fields_set == {"seed"}
