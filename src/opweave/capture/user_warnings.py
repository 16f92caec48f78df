"""Warns at the user's own line. Python prints the line that a warning is put down to."""

import contextlib
import sys
import traceback
import warnings

from opweave.capture.places import users_line
from opweave.core.errors import OpweaveWarning


def warn_user(message: str) -> None:
    for level, (frame, line) in enumerate(traceback.walk_stack(sys._getframe()), start=1):
        file = frame.f_code.co_filename
        is_script = file.startswith(("<string>", "<stdin>", "<python-input", "<ipython"))
        if is_script or (users_line([(file, line)]) and file != contextlib.__file__):
            warnings.warn(message, OpweaveWarning, stacklevel=level)
            return
    warnings.warn_explicit(message, OpweaveWarning, "opweave", 0)
