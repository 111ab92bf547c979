"""Each flag of trtllm-serve and each key of its YAML: its effect, its notice or its refusal."""

import json
import os
import socket
from functools import reduce
from pathlib import Path

import pytest
import yaml

from spec_exec import SamplingParams, host
from spec_exec.cli import serve
from spec_exec.config.server import ServerArgs
from spec_exec.distributed import job
from spec_exec.errors import ConfigError
from spec_exec.executor import PyExecutor
from spec_exec.serve.server import bind, listen

from conformance import EVERY_MODE, MTP, pair
from serving import serving
from tiny_models import DATA, PROMPTS, TARGET, copy_model

TUNING = "tuning options have no effect"
DRAFT = {"speculative_model": str(DATA / "pard")}


@pytest.fixture
def start(cli, monkeypatch, tmp_path):
    """Goes as far as a loaded executor. Returns the error, or all settings; and the notices."""

    def start(flags="", file=None, model=TARGET):
        found = {}

        def load(args, options, log_level, report_addr):
            with PyExecutor(options) as executor:
                found.update(executor.args.model_dump(serialize_as_any=True), server=vars(args), log_level=log_level)

        monkeypatch.setattr(serve, "run", load)
        arguments = flags.split() if isinstance(flags, str) else list(flags)
        if file is not None:
            (tmp_path / "file.yaml").write_bytes(
                file if isinstance(file, bytes) else yaml.safe_dump(json.loads(json.dumps(file, default=str))).encode()
            )
            arguments += ["--extra_llm_api_options", tmp_path / "file.yaml"]
        code, _, notices = cli("serve", model, *arguments)
        return code or found, notices

    return start


def at(settings, path):
    return reduce(dict.get, path.split("."), settings)


def nested(path, value):
    return reduce(lambda inner, key: {key: inner}, reversed(path.split(".")), value)


@pytest.mark.parametrize(
    ("flags", "path", "value"),
    [
        ("", "server.host", "localhost"),
        ("--host 127.0.0.1", "server.host", "127.0.0.1"),
        ("--port 9", "server.port", 9),
        ("--api-key k", "server.api_key", "k"),
        ("--served_model_name x", "server.served_model_name", "x"),
        ("--chat_template {{x}}", "server.chat_template", "{{x}}"),
        (f"--chat_template {DATA / 'README.md'}", "server.chat_template", (DATA / "README.md").read_text()),
        ("--allow_request_chat_template", "server.allow_request_chat_template", True),
        ("--tool_parser qwen3", "server.tool_parser", "qwen3"),
        ("--logits_processor x=json:loads", "server.logits_processors.x", json.loads),
        ("--max_queue-size=3", "server.max_queue_size", 3),
        ("--reasoning_parser deepseek_r1", "reasoning_parser", "deepseek-r1"),
        ("--log_level verbose", "log_level", "debug"),
        (f"--tokenizer {MTP}", "tokenizer", str(MTP)),
        ("--max_batch_size 3 --backend pytorch --max_beam_width 1 --no-telemetry", "max_batch_size", 3),
        ("--max-num-tokens 99 --tp_size 1 --pp_size 1 --cp_size 1", "max_num_tokens", 99),
        ("--max_seq_len 77 --tensor_parallel_size 1", "max_seq_len", 77),
        ("--free_gpu_memory_fraction 0.2", "kv_cache_config.free_gpu_memory_fraction", 0.2),
        ("--kv_cache_free_gpu_memory_fraction 0.2", "kv_cache_config.free_gpu_memory_fraction", 0.2),
        ("--enable_chunked_prefill", "enable_chunked_prefill", True),
        ("--trust_remote_code", "trust_remote_code", True),
        ("--generation-config auto", "generation_config", "auto"),
        ("--max_seq_len 50 --set max_seq_len=60 --set kv_cache_config.max_tokens=99", "max_seq_len", 60),
        ("--set kv_cache_config.enable_block_reuse=false", "kv_cache_config.enable_block_reuse", False),
        (f"--draft {DATA / 'dspark-deepspec'}", "speculative_config.decoding_type", "DSpark"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_flag_takes_effect(start, flags, path, value):
    settings, notices = start(flags)
    assert (at(settings, path), notices) == (value, "")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *((flags, TUNING) for flags in ("--gpus_per_node 8", "--cluster_size 2")),
        *(
            (flags, "8 does not divide tensor_parallel_size")
            for flags in ("--ep_size 8", "--moe_expert_parallel_size 8")
        ),
        *((flags, TUNING) for flags in ("--enable_attention_dp", "--num_postprocess_workers 4")),
        ("--kv_cache_dtype fp8", "kept at the model's precision"),
        ("--telemetry", "nothing is ever reported"),
        ("--max_batch_size 2048 --max_num_tokens 100", "only that many run at once"),
    ],
)
def test_a_flag_gets_a_notice(start, flags, message):
    settings, notices = start(flags)
    assert (type(settings), notices.count("note:"), message in notices) == (dict, 1, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *((f"--{name}_size 2", "spread the model with tensor_parallel_size") for name in ("pp", "cp")),
        *(
            (f"--{name} x", "not supported")
            for name in ("otlp_traces_endpoint", "server_role", "middleware", "media_io_kwargs")
        ),
        *(
            (f"--{name} x", "not supported")
            for name in ("metadata_server_config_file", "disagg_cluster_uri", "custom_tokenizer")
        ),
        ("--grpc", "not supported"),
        ("--backend tensorrt", "backend: 'tensorrt' is not supported"),
        ("--max_beam_width 2", "no beam search"),
        ("--kv_cache_dtype nvfp4", "should be 'auto' or 'fp8'"),
        ("--hf_revision v2", "has no revision v2"),
        ("--revision v2", "has no revision v2"),
        ("--tool_parser kimi", "tool_parser: should be"),
        ("--chat_template missing.jinja", "neither a Jinja template nor a file"),
        ("--set a", "PATH=YAML_VALUE"),
        ("--logits_processor x=no.such:thing", "NAME=module:callable"),
    ],
)
def test_a_flag_is_refused(start, flags, message):
    assert message in start(flags)[0]


@pytest.mark.parametrize(
    ("path", "value"),
    {
        "max_batch_size": 3,
        "max_num_tokens": 99,
        "max_seq_len": 77,
        "trust_remote_code": True,
        "dtype": "float32",
        "kv_cache_config.free_gpu_memory_fraction": 0.3,
        "kv_cache_config.max_tokens": 512,
        "kv_cache_config.enable_block_reuse": False,
        "kv_cache_config.tokens_per_block": 64,
        "enable_chunked_prefill": False,
        "stream_interval": 10,
        "guided_decoding_backend": "xgrammar",
        "scheduler_config.capacity_scheduler_policy": "STATIC_BATCH",
        "scheduler_config.waiting_queue_policy": "fcfs",
        "print_iter_log": True,
        "enable_iter_perf_stats": True,
        "max_stats_len": -1,
        "return_perf_metrics": True,
        "perf_metrics_max_requests": 5,
        "tokenizer": str(MTP),
        "tokenizer_mode": "slow",
        "skip_tokenizer_init": True,
        "generation_config": "auto",
        "reasoning_parser": "qwen3",
    }.items(),
)
def test_a_key_is_honoured(start, path, value):
    settings, notices = start(
        file=nested(path, value) | {"tensor_parallel_size": 1, "pipeline_parallel_size": 1, "backend": "pytorch"}
    )
    assert (at(settings, path), notices) == (value, "")


def test_older_keys_the_environment_and_precedence(start, monkeypatch):
    monkeypatch.setenv("SPEC_EXEC_TEST", "")
    monkeypatch.setenv("SPEC_EXEC_API_KEY", "k")
    file = {
        "kv_cache_free_gpu_memory_fraction": 0.4,
        "kv_cache_config": {"tokens_per_block": 8},
        "env_overrides": {"SPEC_EXEC_TEST": 1},
    }
    settings, _ = start(file=file)
    assert (
        at(settings, "kv_cache_config.free_gpu_memory_fraction"),
        os.environ["SPEC_EXEC_TEST"],
        settings["server"]["api_key"],
    ) == (0.4, "1", "k")
    settings, notices = start("--free_gpu_memory_fraction 0.1", file)
    assert [settings["kv_cache_config"][key] for key in ("free_gpu_memory_fraction", "tokens_per_block")] == [0.1, 8]
    assert "overriding 0.4" in notices
    assert start(file=b"")[0]["max_batch_size"] == 64


def test_whitespace_around_the_api_key_is_dropped(start, monkeypatch):
    monkeypatch.setenv("SPEC_EXEC_API_KEY", "k\n")
    assert start()[0]["server"]["api_key"] == "k"
    assert "api_key: " in start(["--api_key", " "])[0]


def test_all_tuning_keys_share_one_notice(start):
    top = (
        "gpus_per_node moe_config "
        "enable_attention_dp enable_lm_head_tp_in_adp attention_dp_config num_postprocess_workers "
        "allreduce_strategy "
        "attn_backend enable_autotuner enable_min_latency torch_compile_config prefill_cuda_graph_backend "
        "prefill_capture_num_tokens nvfp4_gemm_config use_cute_dsl_blockscaling_mm batch_wait_timeout_ms "
        "batch_wait_timeout_iters batch_wait_max_tokens_ratio garbage_collection_gen0_threshold sampler_type "
        "telemetry_config disable_mm_encoder pytorch_backend_config"
    )
    cache = "host_cache_size disk_cache_size use_kv_cache_manager_v2 mamba_ssm_cache_dtype sink_token_length"
    _, notices = start(file=dict.fromkeys(top.split(), 1) | {"kv_cache_config": dict.fromkeys(cache.split(), 1)})
    (notice,) = notices.splitlines()
    assert set(notice.rpartition(": ")[2].rstrip(".").split(", ")) == {*top.split(), *cache.split()}


@pytest.mark.parametrize(
    "path",
    [
        *(
            "quant_config",
            "force_dynamic_quantization",
            "kv_cache_config.max_attention_window",
            "sparse_attention_config",
        ),
        *(
            "kv_cache_compression_config",
            "enable_lora",
            "lora_config",
            "model_kwargs",
            "load_format",
            "checkpoint_format",
        ),
        *(
            "custom_tokenizer",
            "max_beam_width",
            "batched_logits_processor",
            "post_processor_hook",
            "pipeline_parallel_size",
        ),
        *(
            "context_parallel_size",
            "cache_transceiver_config",
            "kv_connector_config",
            "orchestrator_type",
            "encode_only",
        ),
        *(f"speculative_config.{key}" for key in ("load_format", "rejection_sample_method")),
    ],
)
def test_a_key_that_would_change_results_is_refused_unless_null(start, path):
    (line,) = start(file=nested(path, 2))[0].splitlines()
    assert line.startswith(f"error: {path}: 2 is not supported; ")
    assert isinstance(start(file=nested(path, None))[0], dict)


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        (
            "pard",
            {
                "decoding_type": "DraftTarget",
                "speculative_model": None,
                "speculative_model_dir": DRAFT["speculative_model"],
            },
            {"decoding_type": "Draft_Target", **DRAFT},
        ),
        ("pard", {"draft_len_schedule": {"4": 8, "8": 2}}, {"draft_len_schedule": {4: 8, 8: 2}}),
        ("pard", {"max_concurrency": 3, "use_rejection_sampling": True, "mask_token_id": 255}, None),
        ("pard", {"sa_config": {"threshold": 2, "enable_global_pool": True}}, None),
        ("pard", {"use_sa_spec": True, "sa_spec_threshold": 2}, None),
        ("pard", {"max_total_draft_tokens": 20}, "has no effect: PARD drafts a chain of 8"),
        *(
            ("pard", {key: True}, TUNING)
            for key in ("enable_penalty", "allow_advanced_sampling", "advanced_sampling_mode")
        ),
        ("eagle3-original", {"decoding_type": "Eagle"}, "is taken for Eagle3"),
        (
            "eagle3-original",
            {"eagle3_model_arch": "llama3", "eagle3_layers_to_capture": [0, 2, 4]},
            "overriding [1, 3, 4]",
        ),
        ("eagle3-original", {"use_dynamic_tree": True, "dynamic_tree_max_topK": 2, "max_total_draft_tokens": 7}, None),
        ("eagle3-original", {"dynamic_tree_max_topK": 2}, "no effect without use_dynamic_tree"),
        ("eagle3-original", {"eagle_choices": "[[0], [1]]"}, "runs as a chain of 2"),
        *(
            ("eagle3-original", {key: 1}, TUNING)
            for key in (
                "eagle3_one_model",
                "greedy_sampling",
                "posterior_threshold",
                "num_eagle_layers",
                "max_non_leaves_per_layer",
            )
        ),
        (
            "mtp-deepseek-v3",
            {"decoding_type": "MTP", "max_draft_len": None, "num_nextn_predict_layers": 3},
            {"max_draft_len": 3},
        ),
        ("mtp-deepseek-v3", {"use_mtp_vanilla": True}, None),
        ("mtp-deepseek-v3", {"mtp_eagle_one_model": False}, TUNING),
        ("mtp-deepseek-v3", {"relaxed_topk": 10}, "these have no effect: relaxed_topk"),
        (
            "mtp-deepseek-v3",
            {
                "use_relaxed_acceptance_for_thinking": True,
                "relaxed_topk": 10,
                "relaxed_delta": 0.6,
                "begin_thinking_phase_token": 1,
                "end_thinking_phase_token": 2,
            },
            "is lossy",
        ),
        ("dflash-deepspec", {"mask_token_id": 254, "target_layer_ids": [1, 3, 5]}, None),
        ("dspark-deepspec", {"block_size": 7, "markov_rank": 16, "markov_head_type": "vanilla"}, None),
        ("dspark-deepspec", {"attention_backend": "TRTLLM"}, TUNING),
        (
            "mtp-deepseek-v3",
            {"decoding_type": "SA", "max_matching_ngram_size": 4, "enable_global_pool": True, "global_pool_size": 99},
            None,
        ),
        ("mtp-deepseek-v3", {"decoding_type": "NGram", "max_matching_ngram_size": 4, "is_public_pool": False}, None),
        *(
            ("mtp-deepseek-v3", {"decoding_type": "NGram", key: False}, "served by SA")
            for key in ("is_keep_all", "is_use_oldest")
        ),
        ("mtp-deepseek-v3", {"decoding_type": "AUTO"}, {"decoding_type": "MTP"}),
    ],
    ids=lambda value: "-".join(value)[:40] if isinstance(value, dict) else "",
)
def test_a_speculative_field(start, name, fields, expected):
    """`expected` is a notice, or the settings if they are not the fields themselves."""
    target, speculation = pair(name)
    given = {key: value for key, value in (speculation | fields).items() if value is not None}
    settings, notices = start(file={"speculative_config": given}, model=target)
    assert isinstance(settings, dict), settings
    if isinstance(expected, str):
        assert expected in notices
    else:
        assert (expected or fields).items() <= settings["speculative_config"].items()


@pytest.mark.parametrize("mode", ["SaveState", "User_Provided", "UserProvided", "Medusa", "Lookahead"])
def test_other_modes_are_refused(start, mode):
    assert f"no installed mode is called {mode}" in start(file={"speculative_config": {"decoding_type": mode}})[0]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (
            {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4, "prompt_lookup_min": 2},
            {"decoding_type": "NGram", "max_draft_len": 3, "max_matching_ngram_size": 4},
        ),
        (
            {"method": "suffix", "suffix_decoding_max_cached_requests": 100},
            {"decoding_type": "SA", "global_pool_size": 100},
        ),
        ({"model": str(DATA / "eagle3-original"), "draft_tensor_parallel_size": 1}, {"decoding_type": "Eagle3"}),
        (
            {"method": "draft_model", "model": DRAFT["speculative_model"], "parallel_drafting": True},
            {"decoding_type": "PARD"},
        ),
        (
            {"method": "draft_model", "model": str(TARGET), "draft_sample_method": "probabilistic"},
            {"use_rejection_sampling": True},
        ),
        (
            {"method": "suffix", "num_speculative_tokens_per_batch_size": [[1, 4, 3], [5, 8, 0]]},
            {"draft_len_schedule": {4: 3, 65536: 0}},
        ),
        ({"method": "medusa"}, "the method medusa is not supported"),
        ({"method": "ngram", "rejection_sample_method": "synthetic"}, "'synthetic' is not supported"),
        ({"method": "ngram", "quantization": "fp8"}, "draft_quantization: 'fp8' is not supported"),
    ],
)
def test_vllms_speculative_config(start, given, expected):
    settings, _ = start(["--speculative-config", json.dumps(given)])
    assert (
        expected in settings
        if isinstance(expected, str)
        else expected.items() <= settings["speculative_config"].items()
    )


def test_all_of_a_files_problems_come_together(start):
    error, _ = start(
        file={
            "max_batch_sise": 1,
            "enable_lora": True,
            "speculative_config": {"decoding_type": "SA", "max_draft_length": 2},
        }
    )
    assert sorted(line.partition("; ")[2] for line in error.splitlines()) == [
        "did you mean max_batch_size?",
        "did you mean max_draft_len?",
        "requests cannot choose adapters; remove it, and name the one to merge with `lora`",
    ]


def test_a_file_as_people_save_it(start):
    clean = b"max_batch_size: 8\nspeculative_config:\n  decoding_type: NGram\n  max_draft_len: 3\n"
    saved = b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n").replace(b"8", b'"8"').replace(b"3", b"'3'").replace(
        b"NGram", b"NGRAM"
    )
    assert start(file=saved) == start(file=clean)
    assert start(file=clean)[0]["speculative_config"]["max_draft_len"] == 3


def test_a_port_in_use_is_reported_before_loading(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen on localhost" in cli("serve", "./no-model", "--port", taken.getsockname()[1])[0]


def test_of_two_servers_that_load_at_once_the_second_is_told_of_the_port():
    with bind(ServerArgs(host="127.0.0.1", port=0)) as first:
        args = ServerArgs(host="127.0.0.1", port=first.getsockname()[1])
        with bind(args) as second:
            listen(first, args)
            with pytest.raises(ConfigError, match="Choose another --host or --port"):
                listen(second, args)


DEPLOYMENT = """
backend: pytorch
max_batch_size: 256
max_num_tokens: 8192
max_seq_len: 256
tensor_parallel_size: 1
moe_expert_parallel_size: 8
pipeline_parallel_size: 1
trust_remote_code: true
enable_attention_dp: true
print_iter_log: true
stream_interval: 10
num_postprocess_workers: 4
guided_decoding_backend: xgrammar
cuda_graph_config: {enable_padding: true, max_batch_size: 256}
moe_config: {backend: TRTLLM}
kv_cache_config: {dtype: fp8, free_gpu_memory_fraction: 0.8, enable_block_reuse: false}
"""


@pytest.mark.parametrize("mode", [*EVERY_MODE, "Draft_Target", "SA", "NGram", "AUTO"])
@pytest.mark.sampled(3)
def test_a_deployments_file_starts_and_answers(plain, mode):
    expected = plain.generate(PROMPTS[0], SamplingParams(max_tokens=99)).outputs[0]
    target, speculation = EVERY_MODE.get(mode, (TARGET, {"decoding_type": mode} | (DRAFT if "Draft" in mode else {})))
    with serving(target, speculative_config=speculation, **yaml.safe_load(DEPLOYMENT)) as server:
        choice = server.openai.completions.create(model="m", prompt=PROMPTS[0], temperature=0, max_tokens=99).choices[0]
    assert (choice.text, choice.finish_reason) == (expected.text, "stop")
    assert choice.speculative_decoding["total_accepted_draft_tokens"] > 0


def test_a_dry_run_says_what_would_run_and_loads_no_weights(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(PyExecutor, "__init__", lambda *_: pytest.fail("it loaded the model"))
    flags = ["--dry-run", "--port", 0, "--max_seq_len", 64, "--set", "kv_cache_config.max_tokens=128"]
    code, out, _ = cli("serve", TARGET, *flags, "--draft", "lookup", "--report_addr", tmp_path / "address")
    assert not code
    assert "a context of 64 tokens; a KV cache of 128 tokens" in out
    assert "drafter: lookup" in out
    assert list(tmp_path.iterdir()) == []

    assert "not valid Jinja" in cli("serve", TARGET, *flags, "--chat_template", "{% if %}")[0]
    assert "max_seq_len" in cli("serve", TARGET, "--dry-run", "--port", 0, "--max_seq_len", 10**9)[0]


@pytest.mark.parametrize(
    ("flags", "environment", "generation_config", "message"),
    [
        ("--tp_size 2", {"PMI_SIZE": "2"}, "{}", "was launched 2 times"),
        ("", {}, "{", "Cannot read"),
        ("--generation_config auto", {}, '{"top_p": 7}', "top_p: should be"),
    ],
)
def test_a_dry_run_refuses_what_a_start_refuses(
    cli, start, monkeypatch, tmp_path, flags, environment, generation_config, message
):
    model = copy_model(TARGET, tmp_path / "model")
    (model / "generation_config.json").write_text(generation_config)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    error = cli("serve", model, "--dry-run", "--port", 0, *flags.split())[0]
    assert message in str(error)
    assert error == start(flags, model=model)[0]


def test_a_dry_run_shares_the_memory_among_the_ranks(cli, monkeypatch):
    monkeypatch.setattr(job, "check_ranks", lambda size: None)  # MPI need not be installed
    monkeypatch.setattr(host, "available_memory", lambda: 400_000_000)
    flags = ["--dry-run", "--port", 0, "--device", "cpu"]
    assert not cli("serve", TARGET, *flags)[0]
    assert f"only {host.format_bytes(200_000_000)} of memory" in str(cli("serve", TARGET, *flags, "--tp_size", 2)[0])


def test_an_address_file_that_cannot_be_written_is_refused_before_loading(cli, tmp_path):
    for path in tmp_path, tmp_path / "missing" / "address", "/proc/address":
        assert "--report_addr" in str(cli("serve", "no-such-model", "--report_addr", path)[0])


def test_an_empty_template_file_is_refused(start, tmp_path):
    (tmp_path / "empty.jinja").write_text("\n")
    assert "is empty" in start(["--chat_template", tmp_path / "empty.jinja"])[0]


def test_the_compose_file_has_a_valid_command(start):
    compose = yaml.safe_load((Path(__file__).parents[2] / "compose.yaml").read_text())
    command, _, _, *flags = compose["services"]["server"]["command"]  # without the model and its drafter
    assert command == "serve"
    assert start(flags)[0]["server"]["log_format"] == "json"
