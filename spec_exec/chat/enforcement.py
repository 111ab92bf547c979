"""What becomes of a part of a schema that a grammar cannot enforce."""

import logging
import re
from functools import lru_cache

from spec_exec.errors import ConfigError

logger = logging.getLogger(__name__)

_REMEMBERED_NOTICES = 1024
_QUOTE = re.compile("[\"'`]")


def pass_over(what: str, strict: bool) -> None:
    """Logs, once, that `what` is not enforced. If the schema is `strict`, it raises a `ConfigError` instead.

    The log gets only what comes before the first quote, since the rest may be a client's own text.
    """
    if strict:
        raise ConfigError(f"guided_decoding: {what:.200} cannot be enforced. Remove it, or turn strict off.")
    _log_once(_QUOTE.split(what)[0].strip()[:200])


@lru_cache(_REMEMBERED_NOTICES)
def _log_once(what: str) -> None:
    logger.warning("In a schema, %s cannot be enforced, and is passed over. With strict, it is an error.", what)
