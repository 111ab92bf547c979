"""vLLM's `--speculative-config`, as a `speculative_config`."""

import logging
from typing import Any

from spec_exec.errors import ConfigError

logger = logging.getLogger(__name__)

_METHODS = {
    **{name.lower(): name for name in ("MTP", "Eagle3", "DFlash", "DSpark", "NGram")},
    "draft_model": "Draft_Target",
    "suffix": "SA",
}
_RENAMED = {
    "model": "speculative_model",
    "num_speculative_tokens": "max_draft_len",
    "enable_adaptive_verification": "adaptive",
}
_TUNING = ("prompt_lookup_min", "suffix_decoding_max_spec_factor", "suffix_decoding_min_token_prob")
_NEUTRAL = {
    "use_heterogeneous_vocab": False,
    "draft_tensor_parallel_size": 1,
    "max_model_len": None,
    "quantization": None,
}


def from_vllm(given: dict[str, Any]) -> dict[str, Any]:
    """Keys that vLLM does not have pass through, so TensorRT-LLM's may be mixed in."""
    left = {key: value for key, value in given.items() if value is not None and value != _NEUTRAL.get(key)}
    if refused := [key for key in _NEUTRAL if key in left]:
        raise ConfigError(f"--speculative-config: {refused[0]} is not supported; remove it")
    config = _mode(left) | {ours: left.pop(theirs) for theirs, ours in _RENAMED.items() if theirs in left}

    if config.get("decoding_type") == "NGram":
        config["max_matching_ngram_size"] = left.pop("prompt_lookup_max", None) or left.pop("prompt_lookup_min", 5)
        config["is_public_pool"] = False
    if "suffix_decoding_max_tree_depth" in left:
        config["max_matching_ngram_size"] = left.pop("suffix_decoding_max_tree_depth")
    if given.get("method") == "suffix":
        size = left.pop("suffix_decoding_max_cached_requests", None)
        config |= {"enable_global_pool": size != 0, "global_pool_size": size or None}
    if "num_speculative_tokens_per_batch_size" in left:
        config["draft_len_schedule"] = _schedule(left.pop("num_speculative_tokens_per_batch_size"))
    if (sampling := left.pop("draft_sample_method", "greedy")) not in ("greedy", "probabilistic"):
        raise ConfigError(
            f"--speculative-config: draft_sample_method should be greedy or probabilistic, not {sampling}"
        )
    if sampling == "probabilistic":
        config["use_rejection_sampling"] = True
    if ignored := [key for key in _TUNING if left.pop(key, None) is not None]:
        logger.warning("These vLLM options cannot change the output, and have no effect here: %s.", ", ".join(ignored))
    return config | left


def _mode(left: dict[str, Any]) -> dict[str, Any]:
    method = left.pop("method", None)
    is_parallel = left.pop("parallel_drafting", False)
    if left.get("model") in ("ngram", "[ngram]"):
        method = left.pop("model").strip("[]")
    if is_parallel and method not in (None, "draft_model"):
        raise ConfigError(f"--speculative-config: parallel_drafting goes with draft_model, not with {method}")
    if method is None or is_parallel:
        return {"decoding_type": "PARD"} if is_parallel else {}
    if (name := _METHODS.get("mtp" if str(method).endswith("_mtp") else str(method).lower())) is None:
        raise ConfigError(
            f"--speculative-config: the method {method} is not supported; use one of {', '.join(_METHODS)}"
        )
    return {"decoding_type": name}


def _schedule(ranges: Any) -> dict[int, int]:
    """In a gap, and above the last range, the length before it holds."""
    try:
        starts = sorted((int(first), int(length)) for first, _, length in ranges)
    except (TypeError, ValueError):
        raise ConfigError(
            "--speculative-config: num_speculative_tokens_per_batch_size takes [from, to, K] triples"
        ) from None
    ends = [first - 1 for first, _ in starts[1:]] + [1 << 16]
    return {end: length for end, (_, length) in zip(ends, starts, strict=False)}
