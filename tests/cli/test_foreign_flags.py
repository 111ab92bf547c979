"""The flags of `vllm serve`, and those of `trtllm-serve` that are not declared: their effect, notice or refusal."""

import json
import shlex
from functools import reduce

import pytest

from spec_exec import LlmArgs
from spec_exec.cli import serve
from spec_exec.cli.flag_translation import translate
from spec_exec.cli.foreign_flags import RULES


@pytest.fixture
def parse(cli, monkeypatch):
    """Goes as far as validated options. Returns the error, or all settings; and the notices."""

    def parse(line):
        found = {}

        def validate(args, options, log_level, report_addr):
            found.update(LlmArgs(**options).model_dump(), server=vars(args))

        monkeypatch.setattr(serve, "run", validate)
        code, _, notices = cli("serve", *shlex.split(line))
        return code or found, notices

    return parse


def assert_settings(settings, expected):
    assert isinstance(settings, dict), settings
    assert {path: reduce(dict.get, path.split("."), settings) for path in expected} == expected


def test_a_command_line_written_for_vllm(parse):
    settings, notices = parse(
        "org/model --host 0.0.0.0 --max-model-len 8K -tp 2 --tool-call-parser hermes --enable-auto-tool-choice "
        "--reasoning-parser deepseek_r1 --served-model-name chat --api-key k --max-num-seqs 7 "
        "--max-num-batched-tokens 2k --gpu-memory-utilization=0.6 --dtype half --no-enable-prefix-caching "
        """--allowed-origins '["http://a", "http://b"]' --block-size 16 --enforce-eager --scheduling-policy fcfs """
        "--trust-remote-code --generation-config vllm --tokenizer-mode hf --tokenizer-revision 0123 -q awq "
        "--no-enable-chunked-prefill --load-format safetensors -dp 1 -pp 1 --shutdown-timeout 9 --no-enable-lora"
    )
    expected = {
        "model": "org/model",
        "max_seq_len": 8192,
        "tensor_parallel_size": 2,
        "reasoning_parser": "deepseek-r1",
        "max_batch_size": 7,
        "max_num_tokens": 2000,
        "dtype": "float16",
        "quantization": "awq",
        "cuda_graph_config": None,
        "enable_chunked_prefill": False,
        "trust_remote_code": True,
        "generation_config": "trtllm",
        "tokenizer_mode": "auto",
        "tokenizer_revision": "0123",
        "kv_cache_config.free_gpu_memory_fraction": 0.6,
        "kv_cache_config.enable_block_reuse": False,
        "kv_cache_config.tokens_per_block": 16,
        "scheduler_config.waiting_queue_policy": "fcfs",
        "server.tool_parser": "hermes",
        "server.served_model_name": "chat",
        "server.api_key": "k",
        "server.allowed_origins": ["http://a", "http://b"],
        "server.drain_timeout": 9,
    }
    assert_settings(settings, expected)
    assert notices == ""


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--served-model-name a m --max_model_len 1.5k", {"model": "m", "max_seq_len": 1500}),
        ("--port 1 --api-key k --model m", {"model": "m", "server.api_key": "k"}),
        ("m --max-model-len -1 --no-enforce-eager", {"max_seq_len": None, "cuda_graph_config.enable_padding": True}),
        ("m --tokenizer --seed --api-key=-tp", {"tokenizer": "--seed", "server.api_key": "-tp"}),
        ("--block-size 8 -- --seed", {"model": "--seed", "kv_cache_config.tokens_per_block": 8}),
        ("m --set kv_cache_config.tokens_per_block=4 --block-size 8", {"kv_cache_config.tokens_per_block": 4}),
        ("m --allowed_origins a,b --allowed_origins '*'", {"server.allowed_origins": ["a", "b", "*"]}),
        ("m --max_stored_bytes 0 --agent_percentage 0.0", {"server.max_stored_bytes": 0, "server.allowed_origins": []}),
        (
            "m --spec-method eagle3 --spec-model d --speculative-config.num_speculative_tokens 3",
            {"speculative_config": {"decoding_type": "Eagle3", "speculative_model": "d", "max_draft_len": 3}},
        ),
    ],
)
def test_the_forms_of_a_flag(parse, line, expected):
    settings, notices = parse(line)
    assert_settings(settings, expected)
    assert notices == ""


def test_a_flag_outranks_the_file(parse, tmp_path):
    file = tmp_path / "file.yaml"
    file.write_text(json.dumps({"max_seq_len": 9, "kv_cache_dtype": "fp8", "kv_cache_config": {"max_tokens": 64}}))
    settings, notices = parse(f"m --config {file} --max-model-len 20 --kv-cache-dtype auto --no-enable-prefix-caching")
    expected = {"max_seq_len": 20, "kv_cache_config.dtype": "auto", "kv_cache_config.max_tokens": 64}
    assert_settings(settings, expected | {"kv_cache_config.enable_block_reuse": False})
    assert "overriding 9" in notices


def test_flags_without_effect_share_one_notice(parse):
    settings, notices = parse(
        "m --swap-space 4 --cudagraph-capture-sizes 1 2 4 --no-async-scheduling --limit-mm-per-prompt.image 0 "
        "--served-model-name a b --fail_fast_on_attention_window_too_large --port 1"
    )
    assert_settings(settings, {"model": "m", "server.served_model_name": "a", "server.port": 1})
    assert notices == (
        "note: These flags of other servers have no effect here: --swap-space, --cudagraph-capture-sizes, "
        "--no-async-scheduling, --limit-mm-per-prompt.image, --served-model-name after its first value, "
        "--fail_fast_on_attention_window_too_large.\n"
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data-parallel-size 2", "--data-parallel-size: not supported; start a server for each replica"),
        ("--enable-lora", "name the one to merge with --lora"),
        ("--hf-overrides.rope_theta 5", "edit a copy of that file"),
        ("--hf-token secret", "set the variable HF_TOKEN"),
        ("--ssl-keyfile key.pem", "put a proxy in front"),
        ("--api-key secret secret2", "--api-key: takes one value here, but has 2"),
        ("--max-model-len long", "--max-model-len: should be a count, such as 8192 or 8K, but is long"),
        ("--max-num-seqs", "--max-num-seqs: needs a value"),
        ("--enforce-eager=false", "--enforce-eager: takes no value"),
        ("--allowed-origins [a]", "a JSON list"),
        ("--allowed-origins [1]", "allowed_origins.0: should be a valid string"),
        ("--spec-tokens 2 -sc {}", "move num_speculative_tokens into the JSON"),
    ],
)
def test_a_flag_is_refused(parse, flags, message):
    error, _ = parse(f"m {flags}")
    assert message in error
    assert "secret" not in error


def test_an_unknown_flag_is_still_an_error(parse):
    assert parse("m --max-model-length 5")[0] == 2


def test_every_rule_yields_only_flags_that_serve_declares():
    declared = {"--" + name.replace("_", "-") for name in serve.serve.__annotations__} | {"--set"}
    for flag, rule in RULES.items():
        if hasattr(rule, "neutral"):
            continue
        words = translate([flag] if rule.is_switch else [flag, "1"], ())
        assert {word.partition("=")[0] for word in words if word.startswith("-")} <= declared, flag
