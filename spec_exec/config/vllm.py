"""Translates vLLM's `--speculative-config` into a `speculative_config`."""

import logging
from typing import Any

from spec_exec.errors import ConfigError

logger = logging.getLogger(__name__)

_DECODING_TYPE_BY_METHOD = {
    "mtp": "MTP",
    "eagle3": "Eagle3",
    "dflash": "DFlash",
    "dspark": "DSpark",
    "ngram": "NGram",
    "draft_model": "Draft_Target",
    "suffix": "SA",
}
# vLLM's keys that differ from ours only in name.
_RENAMED = {
    "model": "speculative_model",
    "num_speculative_tokens": "max_draft_len",
    "enable_adaptive_verification": "adaptive",
    "quantization": "draft_quantization",
}
# Keys that cannot change the output, and so are ignored with a notice.
_TUNING_KEYS = ("prompt_lookup_min", "suffix_decoding_max_spec_factor", "suffix_decoding_min_token_prob")
# Unsupported keys, each with the one value at which it changes nothing and is accepted.
_NEUTRAL_VALUES = {
    "use_heterogeneous_vocab": False,
    "draft_tensor_parallel_size": 1,
    "max_model_len": None,
}
_LARGEST_BATCH = 1 << 16  # the limit on `max_batch_size`


def from_vllm(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the `speculative_config` that means the same as vLLM's.

    Keys that vLLM does not have pass through, so TensorRT-LLM's may be mixed in.
    """
    # Each stage below pops the keys that it translates.
    remaining = {key: value for key, value in given.items() if value is not None and value != _NEUTRAL_VALUES.get(key)}
    for key in _NEUTRAL_VALUES:
        if key in remaining:
            raise ConfigError(f"--speculative-config: {key} is not supported; remove it")

    config: dict[str, Any] = {}
    decoding_type = _pop_decoding_type(remaining)
    if decoding_type is not None:
        config["decoding_type"] = decoding_type
    if "sa_config" in given:
        config["sa_config"] = given["sa_config"]  # even a null, which turns lookup off
    for theirs, ours in _RENAMED.items():
        if theirs in remaining:
            config[ours] = remaining.pop(theirs)

    if decoding_type == "NGram":
        max_match = remaining.pop("prompt_lookup_max", None)
        if not max_match:
            max_match = remaining.pop("prompt_lookup_min", 5)
        config["max_matching_ngram_size"] = max_match
        config["is_public_pool"] = False
    if "suffix_decoding_max_tree_depth" in remaining:
        config["max_matching_ngram_size"] = remaining.pop("suffix_decoding_max_tree_depth")
    if given.get("method") == "suffix":
        pool_size = remaining.pop("suffix_decoding_max_cached_requests", None)
        config["enable_global_pool"] = pool_size != 0
        config["global_pool_size"] = pool_size or None

    if "num_speculative_tokens_per_batch_size" in remaining:
        config["draft_len_schedule"] = _draft_len_schedule(remaining.pop("num_speculative_tokens_per_batch_size"))

    sample_method = remaining.pop("draft_sample_method", "greedy")
    if sample_method == "probabilistic":
        config["use_rejection_sampling"] = True
    elif sample_method != "greedy":
        raise ConfigError(
            f"--speculative-config: draft_sample_method should be greedy or probabilistic, not {sample_method}"
        )

    _drop_tuning_keys(remaining)
    return config | remaining


def _pop_decoding_type(remaining: dict[str, Any]) -> str | None:
    """Removes the keys that name vLLM's method, and returns our mode for it, or None if they name none."""
    method = remaining.pop("method", None)
    is_parallel = remaining.pop("parallel_drafting", False)
    if remaining.get("model") in ("ngram", "[ngram]"):  # this method may also be given as the model
        del remaining["model"]
        method = "ngram"

    if is_parallel:
        if method not in (None, "draft_model"):
            raise ConfigError(f"--speculative-config: parallel_drafting goes with draft_model, not with {method}")
        return "PARD"
    if method is None:
        return None
    if str(method).endswith("_mtp"):  # vLLM has a name for each family's, such as deepseek_mtp
        return "MTP"

    decoding_type = _DECODING_TYPE_BY_METHOD.get(str(method).lower())
    if decoding_type is None:
        methods = ", ".join(_DECODING_TYPE_BY_METHOD)
        raise ConfigError(f"--speculative-config: the method {method} is not supported; use one of {methods}")
    return decoding_type


def _draft_len_schedule(ranges: Any) -> dict[int, int]:
    """Turns `[from, to, K]` ranges of batch sizes into a map from each range's largest batch size to its draft length.

    In a gap, and above the last range, the length before it holds. So each range ends where the next one starts.
    """
    try:
        starts = sorted((int(first), int(length)) for first, _, length in ranges)
    except (TypeError, ValueError):
        raise ConfigError(
            "--speculative-config: num_speculative_tokens_per_batch_size takes [from, to, K] triples"
        ) from None
    lengths = [length for _, length in starts]
    ends = [first - 1 for first, _ in starts[1:]]
    ends.append(_LARGEST_BATCH)
    return dict(zip(ends, lengths, strict=False))  # an empty list of ranges has an end but no length


def _drop_tuning_keys(remaining: dict[str, Any]) -> None:
    ignored = [key for key in _TUNING_KEYS if key in remaining]
    for key in ignored:
        del remaining[key]
    if ignored:
        logger.warning("These vLLM options cannot change the output, and have no effect here: %s.", ", ".join(ignored))
