"""Copies failwell's warnings and errors to a file, from any process that a test starts.

It takes records as they are made, so no format, handler or filter can hide one, and it changes
nothing about where they go. It imports little, because it is loaded before gevent patches.
"""

import json
import logging
import os

#: Environment variables: the file, the number of the test that started this process, and the name
#: of the worker that this process belongs to.
FILE, SINCE, WORKER = "LOG_TAP_FILE", "LOG_TAP_SINCE", "LOG_TAP_WORKER"


def install() -> None:
    make = logging.getLogRecordFactory()
    if make.__name__ == "tapped":  # A pytest that another pytest started.
        return

    def tapped(*args, **kwargs):
        record = make(*args, **kwargs)
        # `makeLogRecord` makes one with no name, and fills it in afterwards.
        if str(record.name).partition(".")[0] == "failwell" and record.levelno >= logging.WARNING:
            _copy(record)
        return record

    logging.setLogRecordFactory(tapped)


def _copy(record: logging.LogRecord) -> None:
    if FILE not in os.environ:
        return
    try:
        text = record.getMessage()
        if record.exc_info and (error := record.exc_info[1]) is not None:
            text += f" [{type(error).__name__}: {error}]"
    except Exception:
        text = f"{record.msg} [could not be formatted]"
    line = {
        "text": text,
        "level": record.levelname,
        "place": f"{record.filename}:{record.lineno}",
        "worker": os.environ.get(WORKER),
        "pid": os.getpid(),
        "since": int(os.environ[SINCE]),
    }
    # One write in append mode, so that processes never interleave.
    descriptor = os.open(os.environ[FILE], os.O_WRONLY | os.O_APPEND)
    try:
        os.write(descriptor, json.dumps(line).encode() + b"\n")
    finally:
        os.close(descriptor)
