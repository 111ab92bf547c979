"""What becomes of a part of a schema that a grammar cannot enforce."""

import logging
from functools import lru_cache

from spec_exec.errors import ConfigError

logger = logging.getLogger(__name__)

_REMEMBERED_NOTICES = 1024


def pass_over(what: str, strict: bool) -> None:
    """Logs, once, that `what` is not enforced. If the schema is `strict`, it raises a `ConfigError` instead."""
    if strict:
        raise ConfigError(f"guided_decoding: {what:.200} cannot be enforced. Remove it, or turn strict off.")
    _log_once(f"{what:.200}")


@lru_cache(_REMEMBERED_NOTICES)
def _log_once(what: str) -> None:
    logger.warning("In a schema, %s cannot be enforced, and is passed over. With strict, it is an error.", what)
