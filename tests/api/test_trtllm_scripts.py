"""What scripts written for TensorRT-LLM do with the Python API."""

import pytest
import torch

from spec_exec.llmapi import (
    AttentionDpConfig,
    ContextChunkingPolicy,
    DynamicBatchConfig,
    KvCacheConfig,
    MoeConfig,
    RequestPerfMetrics,
    SchedulerConfig,
    TorchCompileConfig,
)
from spec_exec.sampling_params import LogitsProcessor, SamplingParams

from tiny_models import PROMPTS, TARGET


def test_a_script_that_passes_on_every_default_of_its_parser(make_llm, plain):
    llm = make_llm(
        backend="pytorch",
        load_format="auto",
        max_seq_len=None,
        max_beam_width=1,
        moe_expert_parallel_size=-1,
        gather_generation_logits=False,
        orchestrator_type=None,
        cuda_graph_config=None,
        moe_config=MoeConfig(backend="CUTLASS"),
        attention_dp_config=AttentionDpConfig(timeout_iters=0),
        torch_compile_config=TorchCompileConfig(enable_inductor=True),
        kv_cache_config=KvCacheConfig(max_tokens=512, event_buffer_max_size=0, mamba_ssm_cache_dtype="auto"),
        scheduler_config=SchedulerConfig(
            context_chunking_policy=ContextChunkingPolicy.EQUAL_PROGRESS, dynamic_batch_config=DynamicBatchConfig()
        ),
    )
    params = SamplingParams(
        max_tokens=8, logprobs=False, prompt_logprobs=False, use_beam_search=False, additional_model_outputs=None
    )
    result = llm.generate(PROMPTS[0], params)
    (output,) = result.outputs
    assert output.token_ids == plain.generate(PROMPTS[0], SamplingParams(max_tokens=8)).outputs[0].token_ids
    assert output.logprobs is output.prompt_logprobs is output.request_perf_metrics is None
    assert result.context_logits is output.generation_logits is None


def test_a_subclass_of_logits_processor(plain):
    class CountUp(LogitsProcessor):
        def __call__(self, request, scores, ids, stream, client):
            with torch.cuda.stream(stream):
                scores[:, :, torch.tensor(ids)[0, -1] + 1] += 1e4

    output = plain.generate([40], SamplingParams(max_tokens=3, logits_processor=CountUp())).outputs[0]
    assert output.token_ids == [41, 42, 43]
    with pytest.raises(TypeError, match="abstract"):
        LogitsProcessor()


def test_the_groups_of_perf_metrics(make_llm):
    llm = make_llm(
        return_perf_metrics=True,
        kv_cache_config={"tokens_per_block": 4},
        speculative_config={"decoding_type": "Draft_Target", "speculative_model": TARGET, "max_draft_len": 2},
    )
    params = SamplingParams(max_tokens=7, ignore_eos=True)
    cold, warm = (llm.generate(list(range(20, 34)), params).outputs[0].request_perf_metrics for _ in range(2))
    assert not params.return_perf_metrics
    assert isinstance(warm, RequestPerfMetrics)

    times = warm.timing_metrics
    assert cold.timing_metrics.last_token_time <= times.arrival_time <= times.first_scheduled_time
    assert times.first_scheduled_time < times.first_token_time < times.last_token_time
    to_first_token = (times.first_token_time - times.arrival_time).total_seconds()
    assert to_first_token == pytest.approx(warm.first_token_time - warm.arrival_time, abs=1e-5)
    assert (warm.last_iter - warm.first_iter, warm.iter) == (2, warm.last_iter)

    pages = warm.kv_cache_metrics
    assert (cold.kv_cache_metrics.kv_cache_hit_rate, pages.kv_cache_hit_rate) == (0, 0.75)
    assert (pages.num_reused_blocks, pages.num_missed_blocks) == (3, 1)
    assert pages.num_total_allocated_blocks == cold.kv_cache_metrics.num_new_allocated_blocks

    drafts = warm.speculative_decoding
    assert (drafts.total_draft_tokens, drafts.total_accepted_draft_tokens, drafts.acceptance_rate) == (4, 4, 1)
