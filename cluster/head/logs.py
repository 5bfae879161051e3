"""The latest lines of the cluster's log, in bounded memory. A reader that falls behind is told how many it missed."""

import logging
import secrets
import threading
from collections import deque
from collections.abc import Callable
from itertools import islice

from ..service import LogExcerpt, LogLine

MAX_LINES = 5000
MAX_CHARACTERS = 4000
_MAX_CURSOR_DIGITS = 20  # `int` raises at a very long number


class LineHandler(logging.Handler):
    """Passes each record on as a line that is short, and can be written in UTF-8."""

    def __init__(self, add: Callable[[LogLine], None]) -> None:
        super().__init__()
        self._add = add

    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = self.format(record)[:MAX_CHARACTERS].encode(errors="replace").decode()
            self._add(LogLine(record.created, record.levelname.lower(), message))
        except Exception:  # a bad format string must not fail the code that logged it
            self.handleError(record)


class LogRing:
    def __init__(self) -> None:
        self._id = secrets.token_hex(4)  # a restarted head counts from zero, and must not honour old cursors
        self._lines: deque[LogLine] = deque(maxlen=MAX_LINES)
        self._num_written = 0
        self._mutex = threading.Lock()  # any thread may log

    def add(self, line: LogLine) -> None:
        with self._mutex:
            self._lines.append(line)
            self._num_written += 1

    def read(self, cursor: str) -> LogExcerpt:
        """The lines after `cursor`, or all that are kept if it is not one of this ring's."""
        ring_id, _, count = cursor.partition("-")
        num_read = 0
        if ring_id == self._id and count.isdecimal():
            num_read = int(count[:_MAX_CURSOR_DIGITS])
        with self._mutex:
            num_new = max(0, self._num_written - num_read)
            newest_first = list(islice(reversed(self._lines), num_new))
            lines = newest_first[::-1]
            return LogExcerpt(lines, num_new - len(lines), f"{self._id}-{self._num_written}")
