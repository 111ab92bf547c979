"""Warnings that many requests may earn, and that the log should hold once."""

import logging
from functools import cache

logger = logging.getLogger(__name__)


@cache
def notice_once(message: str) -> None:
    """Logs a warning, unless it has been logged before. The message must not hold a client's text."""
    logger.warning(message)
