"""The flags of `vllm serve` and `trtllm-serve` that `spec-exec serve` does not declare as they are, and their rules."""

import json
import re
from collections.abc import Callable

from spec_exec.cli.flag_rules import (
    SWITCH_OFF,
    SWITCH_ON,
    Assigned,
    FirstOf,
    Ignored,
    Refused,
    Renamed,
    Rule,
    Speculative,
)

_FACTOR_BY_SUFFIX = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}


def _count(text: str) -> str:
    """Returns the digits of a count as vLLM writes it, in which 8k is 8000 and 8K is 8192."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)([kKmM]?)", text)
    if match is None or ("." in text and not match[2]):
        raise ValueError("should be a count, such as 8192 or 8K")
    return str(round(float(match[1]) * _FACTOR_BY_SUFFIX[match[2]]))


def _length(text: str) -> str | None:
    """Returns the digits of a `--max-model-len`, or None if it asks for the longest that fits."""
    return None if text.lower() in ("auto", "-1") else _count(text)


def _respelled(ours_by_theirs: dict[str, str | None]) -> Callable[[str], str | None]:
    """Returns a function that replaces the listed values, and keeps any other."""
    return lambda value: ours_by_theirs.get(value, value)


# Flags that mean what one of our flags or keys does.
_HONOURED: dict[str, Rule] = {
    "--api-key": Renamed("--api-key"),
    "--served-model-name": FirstOf(),
    "--tool-call-parser": Renamed("--tool-parser"),
    "--trust-request-chat-template": Renamed("--allow-request-chat-template", is_switch=True),
    "--trust-remote-code": Renamed("--trust-remote-code", is_switch=True),
    "--shutdown-timeout": Renamed("--drain-timeout"),
    "--max-model-len": Renamed("--max-seq-len", _length),
    "--max-num-seqs": Renamed("--max-batch-size"),
    "--max-num-batched-tokens": Renamed("--max-num-tokens", _count),
    "--gpu-memory-utilization": Renamed("--free-gpu-memory-fraction"),
    "--kv-cache-dtype": Renamed("--kv-cache-dtype", _respelled({"fp8_e4m3": "fp8", "fp8_e5m2": "fp8"})),
    "--generation-config": Renamed("--generation-config", _respelled({"vllm": "trtllm"})),
    "-tp": Renamed("--tensor-parallel-size"),
    "-pp": Renamed("--pipeline-parallel-size"),
    "-q": Renamed("--quantization"),
    "--model-impl": Assigned("model_impl", _respelled({"vllm": "auto"})),
    "--block-size": Assigned("kv_cache_config.tokens_per_block"),
    "--enable-prefix-caching": Assigned("kv_cache_config.enable_block_reuse", is_switch=True),
    "--enable-chunked-prefill": Assigned("enable_chunked_prefill", is_switch=True),
    "--enforce-eager": Assigned("cuda_graph_config", _respelled({SWITCH_ON: "null", SWITCH_OFF: None}), is_switch=True),
    "--scheduling-policy": Assigned("scheduler_config.waiting_queue_policy"),
    "--skip-tokenizer-init": Assigned("skip_tokenizer_init", is_switch=True),
    "--stream-interval": Assigned("stream_interval"),
    "--tokenizer-mode": Assigned("tokenizer_mode", _respelled({"hf": "auto"})),
    "--tokenizer-revision": Assigned("tokenizer_revision", json.dumps),  # quoted, since a commit may be all digits
    "--spec-method": Speculative("method"),
    "--spec-model": Speculative("model"),
    "--spec-tokens": Speculative("num_speculative_tokens"),
    # These ask for what is always done.
    "--enable-auto-tool-choice": Rule(is_switch=True),
    "--enable-prompt-tokens-details": Rule(is_switch=True),
    "--enable-reasoning": Rule(is_switch=True),
    "--language-model-only": Rule(is_switch=True),
}

# fmt: off
_IGNORED_WITH_A_VALUE = (
    # Kernels, compilation and placement.
    "--all2all-backend", "--attention-backend", "--attention-config", "-ac", "--compilation-config", "-cc",
    "--cudagraph-capture-sizes", "--distributed-executor-backend", "--guided-decoding-backend", "--kernel-config",
    "--linear-backend", "--max-cudagraph-capture-size", "--max-seq-len-to-capture", "--moe-backend",
    "--optimization-level", "--performance-mode",
    # Memory and scheduling.
    "--cpu-offload-gb", "--kv-offloading-backend", "--kv-offloading-size", "--long-prefill-token-threshold",
    "--mamba-cache-mode", "--mamba-ssm-cache-dtype", "--prefix-caching-hash-algo", "--safetensors-load-strategy",
    "--swap-space",
    # Processes of the front end, and their logs.
    "--api-server-count", "--disable-access-log-for-endpoints", "--input-processor-workers", "--max-log-len",
    "--num-serve-frontends", "--renderer-num-workers", "--uvicorn-log-level",
    # Images and video, which no request may hold.
    "--allowed-local-media-path", "--allowed-media-domains", "--limit-mm-per-prompt", "--media-load-workers",
    "--mm-encoder-tp-mode", "--mm-processor-cache-gb", "--mm-processor-cache-type", "--mm-processor-kwargs",
    "--video-pruning-rate",
    # Settings of features that another flag would have to turn on.
    "--agent-types", "--grpc-protocol", "--max-cpu-loras", "--max-lora-rank", "--max-loras",
    # A request without a seed of its own promises no particular tokens.
    "--seed",
)
_IGNORED_SWITCHES = (
    "--async-scheduling", "--disable-cascade-attn", "--disable-custom-all-reduce", "--disable-fastapi-docs",
    "--disable-hybrid-kv-cache-manager", "--disable-log-requests", "--disable-log-stats",
    "--disable-uvicorn-access-log", "--enable-eplb", "--enable-expert-parallel", "-ep", "--enable-flashinfer-autotune",
    "--enable-log-outputs", "--enable-log-requests", "--enable-request-id-headers", "--enable-server-load-tracking",
    "--fail-fast-on-attention-window-too-large", "--skip-mm-profiling", "--use-tqdm-on-load",
)
# fmt: on

_BEHIND_A_PROXY = Refused("this is plain HTTP on a port; remove it, and put a proxy in front")
_ONE_REPLICA = Refused("start a server for each replica, or spread one with --tensor-parallel-size", ("1",))
_ONLY_TENSOR_PARALLELISM = Refused("spread the model with --tensor-parallel-size", ("1",))
_ONLY_MERGED_LORA = "requests cannot choose adapters; name the one to merge with --lora"
_ONLY_TEXT = "this server only generates text; remove it"
_NO_PLUG_INS = Refused("no such code is imported; remove it", ("",))
_POOL_SIZE = Refused("size the KV cache with --set kv_cache_config.max_tokens=N, or --gpu-memory-utilization")
_OWN_CONFIG = Refused("config.json is read as it is; edit a copy of that file", ("{}",))
_ANY_FROM_ALLOWED_ORIGINS = Refused("only origins are checked; list them with --allowed-origins", ('["*"]',))

_REFUSED: dict[str, Rule] = {
    # Other weights, or another model.
    "--config-format": Refused("only config.json and GGUF are read; remove it", ("auto", "hf")),
    "--load-format": Refused("the checkpoint's files say how it is read; remove it", ("auto", "safetensors", "gguf")),
    "--hf-overrides": _OWN_CONFIG,
    "--rope-scaling": _OWN_CONFIG,
    "--disable-sliding-window": Refused(_OWN_CONFIG.remedy, is_switch=True),
    "--download-dir": Refused("set the variable HF_HUB_CACHE instead"),
    "--hf-token": Refused("set the variable HF_TOKEN instead"),
    "--enable-lora": Refused(_ONLY_MERGED_LORA, is_switch=True),
    "--lora-modules": Refused(_ONLY_MERGED_LORA),
    # Other replies.
    "--chat-template-content-format": Refused("the format is found from the template; remove it", ("auto",)),
    "--default-chat-template-kwargs": Refused("send chat_template_kwargs with each request", ("{}",)),
    "--override-generation-config": Refused("send those settings with each request", ("{}",)),
    "--structured-outputs-config": Refused("llguidance serves every request; remove it", ("{}",)),
    "--enable-force-include-usage": Refused("send stream_options with each request", is_switch=True),
    "--exclude-tools-when-tool-choice-none": Refused("leave the tools out of such a request", is_switch=True),
    "--return-tokens-as-token-ids": Refused("send return_token_ids with each request", is_switch=True),
    "--logprobs-mode": Refused("logprobs are the model's, before any edit; remove it", ("raw_logprobs",)),
    "--response-role": Refused("replies have the role assistant; remove it", ("assistant",)),
    "--logits-processors": Refused("offer one with --logits-processor NAME=module:callable"),
    "--custom-module-dirs": _NO_PLUG_INS,
    "--post-processor-hook": _NO_PLUG_INS,
    "--reasoning-parser-plugin": _NO_PLUG_INS,
    "--tool-parser-plugin": _NO_PLUG_INS,
    # Another role or layout.
    "--runner": Refused(_ONLY_TEXT, ("auto", "generate")),
    "--task": Refused(_ONLY_TEXT, ("auto", "generate")),
    "--convert": Refused(_ONLY_TEXT, ("auto", "none")),
    "--enable-visual-gen": Refused(_ONLY_TEXT, is_switch=True),
    "--visual-gen-args": Refused(_ONLY_TEXT),
    "--agent-percentage": Refused("no share of a batch is reserved; give requests a priority", ("0", "0.0")),
    "--enable-sleep-mode": Refused("a loaded model cannot give up its memory; remove it", is_switch=True),
    "--kv-transfer-config": Refused("the KV cache stays in this process; remove it"),
    "--kv-cache-memory-bytes": _POOL_SIZE,
    "--num-gpu-blocks-override": _POOL_SIZE,
    "--data-parallel-size": _ONE_REPLICA,
    "-dp": _ONE_REPLICA,
    "--decode-context-parallel-size": _ONLY_TENSOR_PARALLELISM,
    "-dcp": _ONLY_TENSOR_PARALLELISM,
    "--nnodes": Refused("start ranks on several nodes with mpirun", ("1",)),
    # HTTP.
    "--allow-credentials": Refused("browsers send no cookies here; send the key in a header", is_switch=True),
    "--allowed-headers": _ANY_FROM_ALLOWED_ORIGINS,
    "--allowed-methods": _ANY_FROM_ALLOWED_ORIGINS,
    "--root-path": _BEHIND_A_PROXY,
    "--ssl-ca-certs": _BEHIND_A_PROXY,
    "--ssl-certfile": _BEHIND_A_PROXY,
    "--ssl-keyfile": _BEHIND_A_PROXY,
    "--uds": _BEHIND_A_PROXY,
}

RULES: dict[str, Rule] = {
    **_HONOURED,
    **dict.fromkeys(_IGNORED_WITH_A_VALUE, Ignored()),
    **dict.fromkeys(_IGNORED_SWITCHES, Ignored(is_switch=True)),
    **_REFUSED,
}
"""The rule for each flag, by its name with dashes."""
