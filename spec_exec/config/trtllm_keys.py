"""TensorRT-LLM's keys that are not options here: those that are ignored with a notice, and those that are refused.

A *tuning key* cannot change a result. An *unsupported* one can, so it is accepted only at a value that asks for
nothing. Each table covers the releases from 1.0 on.
"""

from spec_exec.config.options import Unsupported

LLM_TUNING_KEYS = frozenset(
    {
        # Processes and parallelism. The layouts matter only under a parallelism that is refused.
        "allreduce_strategy",
        "attention_dp_config",
        "cp_config",
        "dwdp_config",
        "enable_attention_dp",
        "enable_lm_head_tp_in_adp",
        "gpus_per_node",
        "moe_cluster_parallel_size",
        "num_postprocess_workers",
        "num_serve_frontends",
        "pp_partition",
        "ray_placement_config",
        "ray_worker_nsight_options",
        # Kernels, compilation and graphs.
        "attn_backend",
        "disable_flashinfer_sampling",
        "enable_autotuner",
        "enable_in_graph_sampling",
        "enable_low_latency_host_dispatch",
        "enable_min_latency",
        "enable_mixed_sampler",
        "enable_speculative_beam_history_d2h",
        "enable_trtllm_sampler",
        "moe_backend",
        "moe_config",
        "moe_load_balancer",
        "moe_max_num_tokens",
        "nvfp4_gemm_config",
        "prefill_capture_num_tokens",
        "prefill_cuda_graph_backend",
        "pytorch_backend_config",
        "sampler_force_async_worker",
        "sampler_type",
        "torch_compile_config",
        "use_cute_dsl_*",
        "use_torch_sampler",
        # When requests run.
        "batch_wait_max_tokens_ratio",
        "batch_wait_timeout_iters",
        "batch_wait_timeout_ms",
        "enable_early_first_token_response",
        "enable_resource_governor",
        "reorder_policy_config",
        # Sizes and preparations for what is not done here: building an engine, encoders, adapters and returned logits.
        "disable_mm_encoder",
        "encoder_max_batch_size",
        "encoder_max_num_tokens",
        "fail_fast_on_attention_window_too_large",
        "gather_generation_logits",
        "max_cpu_loras",
        "max_input_len",
        "max_lora_rank",
        "max_loras",
        "peft_cache_config",
        # Other ways to fetch the weights, which `load_format` or `checkpoint_format` would have to choose.
        "gms_config",
        "mx_config",
        # Statistics, profiling and logs.
        "enable_energy_metrics",
        "enable_layerwise_nvtx_marker",
        "enable_tqdm",
        "iter_perf_stats_interval",
        "iter_stats_max_iterations",
        "layer_wise_benchmarks_config",
        "prometheus_metrics_config",
        "request_stats_max_iterations",
        "telemetry_config",
        # The rest.
        "garbage_collection_gen0_threshold",
    }
)

KV_CACHE_TUNING_KEYS = frozenset(
    {
        # Offloading.
        "disk_cache_path",
        "disk_cache_size",
        "disk_prefetch_num_reqs",
        "host_cache_size",
        "onboard_blocks",
        "secondary_offload_min_priority",
        "use_uvm",
        # The reuse of pages, and the division of the pool.
        "avg_seq_len",
        "block_reuse_config",
        "block_reuse_policy",
        "copy_on_partial_reuse",
        "cross_kv_cache_fraction",
        "enable_kv_pool_rebalance",
        "enable_partial_reuse",
        "enable_swa_scratch_reuse",
        "max_util_for_resume",
        "pool_ratio",
        "sink_token_length",
        "use_kv_cache_manager_v2",
        # Events and statistics.
        "attention_dp_events_gather_period_ms",
        "event_buffer_max_size",
        "iteration_stats_interval",
        "kv_cache_event_hash_algo",
        # Recurrent states, which are kept as the model's own code keeps them.
        "mamba_ssm_cache_dtype",
        "mamba_ssm_philox_rounds",
        "mamba_ssm_stochastic_rounding",
        "mamba_state_cache_interval",
        "mamba_state_config",
    }
)

SCHEDULER_TUNING_KEYS = frozenset(
    {"context_chunking_policy", "dynamic_batch_config", "enable_prefix_aware_scheduling", "use_python_scheduler"}
)

# These size the graphs of an encoder.
CUDA_GRAPH_TUNING_KEYS = frozenset({"max_num_token", "max_seq_len", "num_tokens", "seq_lens"})


def _off(remedy: str) -> Unsupported:
    """Returns the rule for a switch or a section that must be off or empty."""
    return Unsupported(neutral=(False, {}), remedy=remedy)


_ONLY_TENSOR_PARALLELISM = Unsupported(
    neutral=(1,), remedy="set it to 1, and spread the model with tensor_parallel_size"
)
_ONLY_MERGED_LORA = _off("requests cannot choose adapters; remove it, and name the one to merge with `lora`")
_ONLY_GENERATION = _off("this executor only generates text; remove it")
_ONLY_LOCAL_KV = _off("the KV cache stays in this process; remove it")
_ONLY_MPI = _off("ranks are started over MPI by tensor_parallel_size; remove it")
_ONLY_OWN_LOADER = "weights are read from the checkpoint's own files; remove it"
_NO_SLEEP = _off("a loaded model cannot give up its memory; remove it, and call shutdown() instead")

LLM_UNSUPPORTED = {
    "backend": Unsupported(neutral=("pytorch",), remedy="no engine is built; remove it, or set it to pytorch"),
    "batched_logits_processor": _off("give each request a logits_processor in its SamplingParams instead"),
    "build_config": _off("no engine is built; give max_batch_size, max_num_tokens and max_seq_len as options"),
    "cache_transceiver_config": _ONLY_LOCAL_KV,
    "checkpoint_format": Unsupported(neutral=("HF",), remedy=_ONLY_OWN_LOADER),
    "checkpoint_loader": Unsupported(remedy=_ONLY_OWN_LOADER),
    "context_parallel_size": _ONLY_TENSOR_PARALLELISM,
    "custom_tokenizer": _off("a tokenizer's class is not imported; give its folder or an instance as `tokenizer`"),
    "decoding_config": _off("it is the older form of speculative_config; use that"),
    "enable_lora": _ONLY_MERGED_LORA,
    "enable_sleep": _NO_SLEEP,
    "encode_only": _ONLY_GENERATION,
    "force_dynamic_quantization": _off("the kernels decide how inputs are rounded; remove it"),
    "kv_cache_compression_config": _off("the KV cache keeps every token; remove it"),
    "kv_connector_config": _ONLY_LOCAL_KV,
    "load_format": Unsupported(neutral=("auto", 0), remedy=_ONLY_OWN_LOADER),  # 0 is the enum's value for auto
    "lora_config": _ONLY_MERGED_LORA,
    "max_beam_width": Unsupported(neutral=(1,), remedy="there is no beam search; set it to 1"),
    "mm_encoder_only": _ONLY_GENERATION,
    "model_kwargs": _off("config.json is read as it is; remove it, and edit a copy of that file"),
    "mpi_session": _ONLY_MPI,
    "orchestrator_type": _ONLY_MPI,
    "otlp_traces_endpoint": _off("no traces are exported; remove it, and read /prometheus/metrics"),
    "perf_metrics_output_dir": _off("no files are written; set perf_metrics_max_requests, and read /perf_metrics"),
    "pipeline_parallel_size": _ONLY_TENSOR_PARALLELISM,
    "post_processor_hook": _off("no hook sees the output; remove it, and check the output in the caller"),
    "postprocess_tokenizer_dir": _off("one tokenizer both encodes and decodes; give it as `tokenizer`"),
    "quant_config": _off("keep only its quant_algo, or remove it, since a checkpoint states its own format"),
    "ray_worker_extension_cls": _ONLY_MPI,
    "sleep_config": _NO_SLEEP,
    "sparse_attention_config": _off("attention sees what the checkpoint's config says; remove it"),
}

KV_CACHE_UNSUPPORTED = {
    "max_attention_window": Unsupported(remedy="the windows are those of the checkpoint's config; remove it"),
    "max_gpu_total_bytes": Unsupported(
        neutral=(0,), remedy="size the pool with max_tokens or free_gpu_memory_fraction"
    ),
}

CUDA_GRAPH_UNSUPPORTED = {
    "mode": Unsupported(neutral=("decode",), remedy="there are no graphs for encoders; remove it")
}

_NO_BEAM_SEARCH = "there is no beam search; remove it, or draw several samples with n and best_of"
_NO_DECAY = "top_p is the same at every position; remove it"
_NO_LOGITS = "logits are not returned; ask for logprobs or prompt_logprobs, or read them in a logits_processor"
_NO_SIMPLE_FORMAT = Unsupported(
    neutral=(False,), remedy="each position has a dict from token ids to Logprob; remove it"
)
_ONLY_TOKENS = "nothing from inside the model is returned; remove it"

SAMPLING_UNSUPPORTED = {
    "additional_model_outputs": Unsupported(neutral=([],), remedy=_ONLY_TOKENS),
    "apply_batched_logits_processor": Unsupported(neutral=(False,), remedy="give a logits_processor instead"),
    "beam_search_diversity_rate": Unsupported(neutral=(0,), remedy=_NO_BEAM_SEARCH),
    "beam_width_array": Unsupported(neutral=([], [1]), remedy=_NO_BEAM_SEARCH),
    "early_stopping": Unsupported(neutral=([], False), remedy=_NO_BEAM_SEARCH),
    "exclude_input_from_output": Unsupported(
        neutral=(True,), remedy="the output never repeats the prompt; remove it, and read prompt_token_ids"
    ),
    "length_penalty": Unsupported(neutral=(1,), remedy=_NO_BEAM_SEARCH),
    "logprobs_mode": Unsupported(neutral=("raw",), remedy="logprobs are the model's, before any edit; remove it"),
    "logprobs_simple_format": _NO_SIMPLE_FORMAT,
    "lookahead_config": Unsupported(remedy="there is no Lookahead mode; remove it, and draft with SA"),
    "prompt_logprobs_simple_format": _NO_SIMPLE_FORMAT,
    "return_context_logits": Unsupported(neutral=(False,), remedy=_NO_LOGITS),
    "return_encoder_output": Unsupported(neutral=(False,), remedy=_ONLY_TOKENS),
    "return_generation_logits": Unsupported(neutral=(False,), remedy=_NO_LOGITS),
    "return_routed_experts": Unsupported(neutral=(False,), remedy=_ONLY_TOKENS),
    "spaces_between_special_tokens": Unsupported(neutral=(True,), remedy="the tokenizer decides on spaces; remove it"),
    "top_p_decay": Unsupported(neutral=(1,), remedy=_NO_DECAY),
    "top_p_min": Unsupported(neutral=(0,), remedy=_NO_DECAY),
    "top_p_reset_ids": Unsupported(neutral=([], False), remedy=_NO_DECAY),
    "use_beam_search": Unsupported(neutral=(False,), remedy=_NO_BEAM_SEARCH),
}
