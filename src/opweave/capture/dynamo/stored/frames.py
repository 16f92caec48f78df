"""Saves a traced frame, and gives Dynamo a saved one in place of a new trace.

An entry is read in stages, and the first that does not fit ends the reading:

1. The installed files that the trace has looked into are unchanged.
2. The globals that Dynamo had added can be found again, each through the source of a guard.
3. Every guard's source leads to something with the same description, and the guards hold once they are built.
4. The bytecode and the graph are read. The audit then compares them with the user's code, as it does a new trace.
"""

import builtins
import re
import sys
import uuid
import weakref
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch._dynamo.convert_frame import get_compile_id, input_codes
from torch._dynamo.source import get_global_source_name
from torch._dynamo.types import ConvertFrameReturn, GuardedCode, wrap_guarded_code
from torch._dynamo.utils import orig_code_map
from torch._guards import Source

from opweave.capture.descriptions import Describer, UnstorableError
from opweave.capture.dynamo.analysis import GraphAnalysis
from opweave.capture.dynamo.detour import Detour
from opweave.capture.dynamo.stored.guard_facts import Scope, StoredGuards
from opweave.capture.dynamo.stored.notes import Question, TraceNotes
from opweave.capture.dynamo.stored.pickling import dumps, loads
from opweave.capture.dynamo.touched_objects import Touched
from opweave.capture.places import is_own_code
from opweave.machine.collector import collector_paused
from opweave.machine.software import file_stamp
from opweave.machine.trusted_files import newest_files, read_trusted, write_trusted

FOLDER = "captures"
_MOST_CANDIDATES = 8
_GRAPH = "__compiled_fn"  # How Dynamo's name for the backend's function begins.
_WAYS: dict[str, Callable[[Any], Any]] = {
    "itself": lambda value: value,
    "its type": type,
    "its globals": lambda value: value.__globals__ if type(value) is FunctionType else None,
}


class _Route(NamedTuple):
    """How the reader finds its own counterpart of an object."""

    source: Source
    way: str


class _Entry(NamedTuple):
    files: dict[str, tuple[int, int] | None]
    made_up_names: list[str]
    builtins_name: str
    added_globals: list[tuple[str, bytes]]  # Each may need those before it.
    guards: bytes
    facts: list[Any]
    graph: bytes


@collector_paused()
def save_frame(key: str, frame: Any, code: CodeType, notes: TraceNotes) -> str:
    """Returns the entry's name. Call it before the frame runs. Raises `UnstorableError`."""
    (analysis,), guards = notes.analyses, notes.guards
    if notes.problem or guards is None:
        raise UnstorableError(notes.problem)
    scope, describe, questions = (
        Scope(dict(frame.f_locals), frame.f_globals),
        Describer(),
        [*notes.answers, *notes.settings],
    )
    facts = [*guards.facts(scope, describe), *map(describe.contents, notes.answers.values())]
    facts += _answers(notes.settings, describe)
    describe(frame.f_code)
    if unguarded := [own for own in notes.codes if is_own_code(own.co_filename) and own not in describe.codes]:
        raise UnstorableError(f"no guard leads to {unguarded[0].co_qualname}()")
    files = {traced.co_filename for traced in notes.codes}
    files.update(getattr(sys.modules.get(module), "__file__", None) or "" for module in describe.modules)
    assert analysis.touched is not None
    touched = [item.source for item in analysis.touched if item.source is not None]
    routes = _routes_to([*guards.sources, *touched], scope)
    references: dict[int, Any] = {id(analysis.detour): None}
    references |= {key: route for key, route in routes.items() if _is_users(scope, route)}
    entry = _Entry(
        files={file: file_stamp(file) for file in sorted(files) if not is_own_code(file)},
        made_up_names=notes.made_up_names,
        builtins_name=notes.builtins_name,
        added_globals=_added_globals(notes, guards, scope),
        guards=dumps((guards, questions)),
        facts=facts,
        graph=dumps((code, analysis.without_objects(), _touched_by_source(analysis.touched)), references),
    )
    name = f"{key}-{uuid.uuid4().hex[:12]}"
    write_trusted(FOLDER, f"{name}.frame", dumps(entry))
    return name


def _answers(questions: Iterable[Question], describe: Describer) -> Iterable[str]:
    return (describe.contents(function(*args)) for function, args in questions)


def _routes_to(sources: Iterable[Source], scope: Scope) -> dict[int, _Route]:
    """By the id of the object."""
    routes: dict[int, _Route] = {}
    for source in dict.fromkeys(sources):
        value = scope.value_at(source)
        for way, follow in _WAYS.items():
            if id(found := follow(value)) not in routes:
                routes[id(found)] = _Route(source, way)
    return routes


def _follow(scope: Scope, route: _Route) -> Any:
    return _WAYS[route.way](scope.value_at(route.source))


def _is_users(scope: Scope, route: _Route) -> bool:
    """Pickle needs the classes and functions of torch and opweave by their names, and values such as dtypes."""
    value = _follow(scope, route)
    if issubclass(type(value), torch.Tensor | torch.nn.Module | torch.optim.Optimizer):
        return True
    owner = value if issubclass(type(value), type | FunctionType) else type(value)
    return str(owner.__module__).partition(".")[0] not in ("torch", "opweave", "builtins", "collections", "functools")


def _touched_by_source(touched: Iterable[Touched]) -> list[Touched] | None:
    """None if an object that the bytecode changes cannot be found again."""
    if any(item.is_changed and item.source is None for item in touched):
        return None
    return [item._replace(value=None) for item in touched if item.source is not None]


def _added_globals(notes: TraceNotes, guards: StoredGuards, scope: Scope) -> list[tuple[str, bytes]]:
    namespace = scope.global_names
    found = [(name, dumps(namespace[name])) for name in notes.imported_names]
    waiting = [name for name in notes.made_up_names if not name.startswith(_GRAPH) and name != notes.builtins_name]
    while waiting:
        usable = [source for source in guards.sources if get_global_source_name(source) not in waiting]
        routes = _routes_to(usable, scope)
        if reached := [name for name in waiting if id(namespace[name]) in routes]:
            found += [(name, dumps(routes[id(namespace[name])])) for name in reached]
        elif reached := [name for name in waiting if not isinstance(namespace[name], dict)]:
            found += [(name, dumps(namespace[name])) for name in reached]
        else:
            raise UnstorableError("it reads the globals of a function that no guard leads to")
        waiting = [name for name in waiting if name not in reached]
    return found


def load_frame(
    key: str, frame: Any, frame_state: dict[str, Any], backend: Callable[..., Any]
) -> ConvertFrameReturn | None:
    """`backend` gets the entry's `GraphAnalysis` where it would get a graph."""
    for path in newest_files(FOLDER, f"{key}-*.frame")[:_MOST_CANDIDATES]:
        if (content := read_trusted(path)) is None:
            continue
        reader = _Reader(frame)
        try:
            found = reader.read(loads(content))
        except Exception:  # A source leads nowhere in this job.
            found = None
        if found is None:
            reader.remove_globals()
            continue
        code, manager, analysis = found
        analysis.traced.stored_as, analysis.traced.is_loaded = path.stem, True
        weakref.finalize(code, _remove, frame.f_globals, reader.added).atexit = False
        reader.add_global(reader.graph_name, torch.compiler.disable(backend(analysis, [])))
        input_codes.add(frame.f_code)  # So that `torch.compiler.reset()` finds it.
        orig_code_map[code] = frame.f_code  # Dynamo looks there when the guards fail.
        return wrap_guarded_code(GuardedCode(code, manager, get_compile_id(frame_state)))
    return None


class _Reader:
    def __init__(self, frame: Any) -> None:
        self._code, self._scope = frame.f_code, Scope(dict(frame.f_locals), frame.f_globals)
        self._suffix = f"_{uuid.uuid4().hex[:8]}"  # One entry may be loaded twice into the same globals.
        self._made_up: set[str] = set()
        self.added: list[str] = []
        self.graph_name = ""

    @collector_paused()
    def read(self, entry: _Entry) -> tuple[CodeType, Any, GraphAnalysis] | None:
        if any(file_stamp(file) != stamp for file, stamp in entry.files.items()):
            return None
        scope, describe, self._made_up = self._scope, Describer(), set(entry.made_up_names)
        (self.graph_name,) = (self._renamed(name) for name in entry.made_up_names if name.startswith(_GRAPH))
        self.add_global(builtins_name := self._renamed(entry.builtins_name), vars(builtins))
        for name, content in entry.added_globals:
            value = loads(content, renamed=self._renamed)
            value = _follow(scope, value) if type(value) is _Route else value
            if name in self._made_up:
                self.add_global(self._renamed(name), value)
            else:  # Dynamo's name for a module, which all frames share.
                scope.global_names[name] = value
        guards, questions = loads(entry.guards, renamed=self._renamed)
        facts = (fact for part in (guards.facts(scope, describe), _answers(questions, describe)) for fact in part)
        if any(found != stored for found, stored in zip(facts, entry.facts, strict=True)):
            return None
        manager = guards.have_their_sizes(scope) and guards.build(self._code, scope, builtins_name, self._renamed_in)
        if not manager:
            return None
        detour = Detour(self._code)
        code, analysis, touched = loads(
            entry.graph, lambda route: _follow(scope, route) if route else detour, self._renamed
        )
        analysis.touched = touched and [item._replace(value=scope.value_at(item.source)) for item in touched]
        code = code.replace(co_names=tuple(map(self._renamed, code.co_names)), co_filename=self._code.co_filename)
        return code, manager, analysis

    def _renamed(self, name: str) -> str:
        return name + self._suffix if name in self._made_up else name

    def _renamed_in(self, text: str) -> str:
        return re.sub(r"\w+", lambda word: self._renamed(word[0]), text)

    def add_global(self, name: str, value: Any) -> None:
        self._scope.global_names[name] = value
        self.added.append(name)

    def remove_globals(self) -> None:
        _remove(self._scope.global_names, self.added)


def _remove(namespace: dict[str, Any], names: Iterable[str]) -> None:
    for name in names:
        namespace.pop(name, None)
