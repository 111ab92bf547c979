"""Checks an executor's options as a whole."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress

from spec_exec.checkpoints.source import Checkpoint
from spec_exec.config.llm_args import LlmArgs
from spec_exec.errors import CheckpointError, ConfigError
from spec_exec.executor.startup.devices import settle_device
from spec_exec.modes.registry import check_config

logger = logging.getLogger(__name__)


def parse_args(given: object) -> LlmArgs:
    """Reports the problems of `speculative_config`, whose class only its mode knows, together with all others."""
    try:
        args = LlmArgs.coerce(given)
    except ConfigError as error:
        problems = str(error)
        if isinstance(given, Mapping) and isinstance(speculation := given.get("speculative_config"), Mapping):
            try:
                with suppress(CheckpointError):
                    check_config(speculation, lambda: Checkpoint(str(given.get("model")), given.get("revision")))
            except ConfigError as further:
                problems += f"\n{further}"
        raise ConfigError(problems) from None

    apply_env_overrides(args)
    has_batch_size = "max_batch_size" in args.model_fields_set
    args = settle_device(args)
    if has_batch_size and args.max_batch_size > args.token_budget:
        logger.warning(
            "max_batch_size is %d, but each request needs one of the %d max_num_tokens, so only that many run at once.",
            *(args.max_batch_size, args.token_budget),
        )
    if args.enable_iter_req_stats and not args.enable_iter_perf_stats:
        logger.warning("enable_iter_req_stats has no effect without enable_iter_perf_stats.")
    return args


def apply_env_overrides(args: LlmArgs) -> None:
    os.environ.update({name: str(value) for name, value in (args.env_overrides or {}).items()})
