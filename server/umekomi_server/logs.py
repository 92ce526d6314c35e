"""The log of every process of a server. No line holds a user's text or a key, and no kind of line can flood it.

A call that passes its values as one dict, for a message such as "%(user)s", has them as fields of their own in JSON.
"""

from __future__ import annotations

import datetime
import json
import logging
import os
import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field

from umekomi_shared.errors import ServerError, UmekomiError

log = logging.getLogger("umekomi")
_BURST_LINES, _SECONDS_PER_LINE = 30, 2  # for each place in the code that logs
_chosen = ["info", "text"]


def start_logging(level: str, format: str) -> None:
    _chosen[:] = level, format
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if format == "json" else _Text())
    handler.addFilter(_RateLimit())
    logging.basicConfig(handlers=[handler], force=True)  # so that libraries' warnings take the same form
    logging.captureWarnings(True)
    log.setLevel(level.upper())
    if format == "json":
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


def logging_arguments() -> list[str]:
    """Those of this process's `start_logging`, for a child's."""
    return list(_chosen)


def log_fault(where: str, error: BaseException) -> None:
    """Log the traceback without the exception's message, which may quote a user's text."""
    log.error("%s in %s:\n%s", type(error).__name__, where, "".join(traceback.format_tb(error.__traceback__)).rstrip())


def log_failed_request(error: UmekomiError, user: str, model: str, interface: str) -> None:
    """Only a ServerError's message is logged. That of any other may quote the request."""
    fields = {"user": user, "model": model or "no model", "interface": interface, "error": type(error).__name__}
    if isinstance(error, ServerError):
        message = "a request of %(user)s to %(model)s over %(interface)s failed: %(error)s: %(reason)s"
        log.error(message, fields | {"reason": str(error)})
    else:
        log.warning("a request of %(user)s to %(model)s over %(interface)s failed: %(error)s", fields)


@dataclass
class _Allowance:
    lines: float = _BURST_LINES
    updated_at: float = field(default_factory=time.monotonic)
    left_out: int = 0


class _RateLimit(logging.Filter):
    """A token bucket for each place that logs. The next line from there says how many were left out."""

    def __init__(self) -> None:
        super().__init__()
        self._allowances: dict[tuple[str, int], _Allowance] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        allowance, now = self._allowances.setdefault((record.pathname, record.lineno), _Allowance()), time.monotonic()
        allowance.lines = min(_BURST_LINES, allowance.lines + (now - allowance.updated_at) / _SECONDS_PER_LINE)
        allowance.updated_at = now
        if allowance.lines < 1:
            allowance.left_out += 1
            return False
        allowance.lines -= 1
        record.left_out, allowance.left_out = allowance.left_out, 0
        return True


class _Text(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s umekomi: %(message)s", "%Y-%m-%d %H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        count = getattr(record, "left_out", 0)
        return super().format(record) + (f" ({count:,} such lines before this were left out)" if count else "")


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = datetime.datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds")
        line: dict[str, object] = {"time": when, "level": record.levelname.lower(), "message": super().format(record)}
        line |= record.args if isinstance(record.args, Mapping) else {}
        return json.dumps(
            line | ({"left_out": count} if (count := getattr(record, "left_out", 0)) else {}), default=str
        )
