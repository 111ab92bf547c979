"""TensorRT-LLM's keys that are not options here: accepted at null or at their default, and never ignored silently."""

import pytest

from spec_exec import (
    ConfigError,
    CudaGraphConfig,
    KvCacheConfig,
    LlmArgs,
    MoeConfig,
    MTPDecodingConfig,
    SamplingParams,
    SchedulerConfig,
)

CLASSES = [(LlmArgs, {"model": "m"}), *((cls, {}) for cls in (KvCacheConfig, SchedulerConfig, CudaGraphConfig))]
CLASSES += [(SamplingParams, {}), (MTPDecodingConfig, {})]


@pytest.mark.parametrize(("cls", "required"), CLASSES)
def test_every_key_is_silent_at_null_and_never_at_another_value(cls, required, caplog):
    assert not cls.tuning_keys & {*cls.unsupported, *cls.model_fields}
    unsupported = [key for key in cls.unsupported if key not in cls.model_fields]
    assert cls(**required, **dict.fromkeys([*cls.tuning_keys, *unsupported])) == cls(**required)
    assert caplog.messages == []

    for key in cls.tuning_keys:
        assert cls(**required, **{key: 7}) == cls(**required)
        assert caplog.messages[-1].endswith(f"no effect here: {key}.")
    for key in unsupported:
        with pytest.raises(ConfigError, match=f"^{key}: 7 is not supported; .{{20}}"):
            cls(**required, **{key: 7})


def test_a_file_that_spells_out_the_defaults():
    spelled_out = {
        "max_input_len": 1024,
        "gather_generation_logits": False,
        "mm_encoder_only": False,
        "enable_sleep": False,
        "load_format": "AUTO",
        "checkpoint_format": "hf",
        "kv_cache_dtype": "auto",
        "quant_config": {"quant_algo": None, "kv_cache_quant_algo": None},
        "cache_transceiver_config": {"backend": None},
        "peft_cache_config": {"optimal_adapter_size": 8},
        "kv_cache_config": {"event_buffer_max_size": 0, "max_gpu_total_bytes": 0, "use_uvm": False},
        "scheduler_config": {"use_python_scheduler": False},
        "cuda_graph_config": {"mode": "decode", "padding_enabled": True},
    }
    assert LlmArgs(model="m", **spelled_out).model_dump() == LlmArgs(model="m").model_dump()
    params = SamplingParams(apply_batched_logits_processor=False, return_encoder_output=False, logprobs_mode="raw")
    assert params == SamplingParams()


def test_a_section_with_one_real_value_is_refused():
    with pytest.raises(ConfigError, match="the KV cache stays in this process"):
        LlmArgs(model="m", cache_transceiver_config={"backend": "UCX", "max_tokens_in_buffer": None})


def test_an_unknown_key_passes_only_at_null_and_unless_it_is_misspelt(caplog):
    LlmArgs(model="m", hologram_options=None)
    assert caplog.messages[0].endswith("no effect here: hologram_options.")
    with pytest.raises(ConfigError, match="hologram_options: unknown option"):
        LlmArgs(model="m", hologram_options=False)
    with pytest.raises(ConfigError, match="did you mean max_tokens"):
        SamplingParams(max_token=None)


def test_the_older_place_of_the_caches_dtype():
    args = LlmArgs(model="m", kv_cache_dtype="fp8", kv_cache_config=KvCacheConfig(max_tokens=64))
    assert (args.kv_cache_config.dtype, args.kv_cache_config.max_tokens) == ("fp8", 64)
    with pytest.raises(ConfigError, match="kv_cache_dtype: differs"):
        LlmArgs(model="m", kv_cache_dtype="fp8", kv_cache_config={"dtype": "auto"})


def test_assigning_a_key_follows_the_same_rules(caplog):
    params = SamplingParams(logprobs=2)
    params.use_beam_search = False
    params.logprobs = False
    assert params.model_dump() == SamplingParams().model_dump()

    graphs = CudaGraphConfig()
    graphs.padding_enabled = False
    graphs.seq_lens = [8]
    assert not graphs.enable_padding
    assert caplog.messages[0].endswith("no effect here: seq_lens.")


def test_a_tuning_class_keeps_fields_of_any_release():
    config = MoeConfig(backend="TRITON", later_field=3)
    assert (config.backend, config.later_field, config.max_num_tokens) == ("TRITON", 3, None)
