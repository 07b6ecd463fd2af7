"""The form of the server's log: dated lines of text, or a JSON object on each line."""

import json
import logging
import re
import secrets
from contextvars import ContextVar
from datetime import datetime

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
"""The request that is being handled. Whatever is logged meanwhile carries its id."""

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def new_request_id() -> str:
    return secrets.token_hex(6)


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # A message may quote a file's name, which must not start a line or steer a terminal.
        message = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], record.message)
        tag = f" [{id}]" if (id := request_id.get()) else ""
        return f"{_date(record)} {record.levelname}{tag} {message}"


class JsonFormatter(logging.Formatter):
    """A record's `fields`, given in its `extra`, become keys of the object."""

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": _date(record),
            "level": record.levelname.lower(),
            "request_id": request_id.get(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
            "traceback": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({name: value for name, value in fields.items() if value is not None})


FORMATTERS = {"text": TextFormatter, "json": JsonFormatter}


def _date(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds")
