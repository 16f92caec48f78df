"""The two runs of a program that is edited between them, and the other files that it imports."""

import contextlib
import re
import sys
import tempfile
import types
from pathlib import Path

_EDIT = re.compile(r"EDITED\(([\w.]+), ([\w.]+)\)")
_OTHER_MODULE = "generated_helpers"
_folder = tempfile.TemporaryDirectory()


def is_edited(source):
    return _EDIT.search(source) is not None


def before_the_edit(source):
    return _EDIT.sub(r"\1", source)


def after_the_edit(source):
    return _EDIT.sub(r"\2", source)


@contextlib.contextmanager
def other_modules():
    """Gives a program its `module_of`."""
    names = []

    def module_of(text, is_installed):
        names.append(name := f"{_OTHER_MODULE}_{len(names)}")
        path = Path(_folder.name, "site-packages" if is_installed else "project", f"{name}.py")
        path.parent.mkdir(exist_ok=True)
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
        sys.modules[name] = module = types.ModuleType(name)
        module.__file__ = str(path)
        exec(compile(text, path, "exec"), vars(module))
        return module

    try:
        yield module_of
    finally:
        for name in names:
            del sys.modules[name]
