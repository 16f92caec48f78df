"""Keeps torch's own logs out of the user's terminal while it traces for us."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator

import torch._dynamo

from opweave.capture.dynamo.faithful.overriding import replaced


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Unless the user has asked torch for logs."""
    if os.environ.get("TORCH_LOGS") or logging.getLogger("torch._dynamo").isEnabledFor(logging.INFO):
        yield
        return
    thread = threading.get_ident()

    def is_wanted(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno < logging.WARNING

    known = list(logging.root.manager.loggerDict.items())
    loggers = [logger for name, logger in known if name.startswith("torch") and isinstance(logger, logging.Logger)]
    handlers = {handler for logger in loggers for handler in logger.handlers}
    for handler in handlers:
        handler.addFilter(is_wanted)
    try:
        with replaced(torch._dynamo.utils, "warn_once", lambda *_, **__: None):
            yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_wanted)
