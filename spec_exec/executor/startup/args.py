"""The first stage of start-up: it checks the options as a whole, before any model's file is read."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress

from spec_exec.checkpoints.opening import open_checkpoint
from spec_exec.config.llm_args import LlmArgs
from spec_exec.errors import CheckpointError, ConfigError
from spec_exec.executor.startup.devices import resolve_device
from spec_exec.modes.registry import check_config

logger = logging.getLogger(__name__)


def parse_args(given: object, *, assumes_gpu: bool = False) -> LlmArgs:
    """Returns the options as `LlmArgs`, with the device chosen. One `ConfigError` lists all that is wrong with them.

    With `assumes_gpu`, the device is chosen as on a machine that has a GPU.
    """
    try:
        args = LlmArgs.coerce(given)
    except ConfigError as error:
        raise ConfigError("\n".join([str(error), *_speculation_problems(given)])) from None

    apply_env_overrides(args)
    has_batch_size = "max_batch_size" in args.model_fields_set  # as the user gave them, before any default of a device
    args = resolve_device(args, assumes_gpu=assumes_gpu)
    if has_batch_size and args.max_batch_size > args.token_budget:
        logger.warning(
            "max_batch_size is %d, but each request needs one of the %d max_num_tokens, so only that many run at once.",
            args.max_batch_size,
            args.token_budget,
        )
    if args.enable_iter_req_stats and not args.enable_iter_perf_stats:
        logger.warning("enable_iter_req_stats has no effect without enable_iter_perf_stats.")
    return args


def apply_env_overrides(args: LlmArgs) -> None:
    """Sets the environment variables that the options name."""
    os.environ.update({name: str(value) for name, value in (args.env_overrides or {}).items()})


def _speculation_problems(given: object) -> list[str]:
    """Returns what is wrong with a `speculative_config`. `LlmArgs` cannot check it: only the mode knows its class."""
    if not isinstance(given, Mapping):
        return []
    speculation = given.get("speculative_config")
    if not isinstance(speculation, Mapping):
        return []
    try:
        with suppress(CheckpointError):
            check_config(speculation, lambda: open_checkpoint(str(given.get("model")), given.get("revision")))
    except ConfigError as error:
        return [str(error)]
    return []
