"""Formats the agent's log as text or as JSON.

Each record is exactly one line, with control characters escaped. Messages quote text from claims and devices, which
must not be able to forge a line or drive a terminal. A line also names the driver, device or claim that the task which
logged it was working on, and an exception is reduced to its last few frames.
"""

import json
import logging
import time
import traceback

from devlet.model.names import printable
from devlet.platform.telemetry import subject

_TRACEBACK_FRAMES = 4


def _fields(record: logging.LogRecord) -> dict[str, str]:
    fields = dict(subject.get())
    if record.exc_info and record.exc_info[1]:
        frames = traceback.extract_tb(record.exc_info[2])[-_TRACEBACK_FRAMES:]
        fields["error"] = repr(record.exc_info[1])
        fields["at"] = " < ".join(f"{frame.filename}:{frame.lineno}" for frame in reversed(frames))
    return fields


def _time(record: logging.LogRecord) -> str:
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(record.created))}.{int(record.msecs):03}Z"


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = [
            f"{name}={json.dumps(value, ensure_ascii=False) if ' ' in value or '=' in value else value}"
            for name, value in _fields(record).items()
        ]
        return printable(" ".join([_time(record), f"{record.levelname:7}", record.getMessage(), *fields]))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": _time(record), "level": record.levelname.lower(), "message": record.getMessage()}
        return json.dumps(line | _fields(record))


def configure(level: str, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if as_json else TextFormatter())
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    # These libraries log every request, and at debug level its headers.
    for library in ("asyncio", "grpclib", "h2", "hpack"):
        logging.getLogger(library).setLevel(max(logging.WARNING, logging.getLogger().level))
