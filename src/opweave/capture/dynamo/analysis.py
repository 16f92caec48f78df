"""All that a front end needs to know of a graph. It is worked out while Dynamo compiles, or read from the cache."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule

from opweave.capture.dynamo.blocks.stamping import Blocks
from opweave.capture.dynamo.break_reasons import graph_break_of
from opweave.capture.dynamo.detour import Detour, detour_of_frame
from opweave.capture.dynamo.faithful.backward_reads import watches_values
from opweave.capture.dynamo.faithful.changes import notes_on
from opweave.capture.dynamo.guards import guarded_graph
from opweave.capture.dynamo.host_code import HostCode
from opweave.capture.dynamo.touched_objects import Touched, touched_objects
from opweave.capture.dynamo.traced import TracedGraph
from opweave.capture.dynamo.undo import Undo
from opweave.capture.record.recorder import CPU

_ANALYSES = "opweave_analyses"  # An attribute of Dynamo's OutputGraph.


@dataclass
class GraphAnalysis:
    traced: TracedGraph
    host_code: HostCode
    graph_break: str | None
    detour: Detour
    touched: list[Touched] | None  # In the call that is about to run. None if they are not known.
    functions: set[tuple[str, str, int]]  # The file, name and first line of each that was traced.
    names: set[str]  # The attributes and globals that those mention.
    changes_objects: bool
    why_not_storable: str | None
    # The compiled function fills these in.
    undo: Undo | None = None
    has_handlers: bool = False
    fixes_a_size: bool = False

    def without_objects(self) -> "GraphAnalysis":
        return replace(self, touched=None)


def analyse(
    module: GraphModule, device: torch.device = CPU, numbers_are_inputs: bool = True, may_run_plainly: bool = False
) -> GraphAnalysis:
    """Call this from a backend. Raises `UncapturableError`."""
    output = InstructionTranslator.current_tx().output
    host_code = HostCode(module, numbers_are_inputs and device == CPU, may_run_plainly)
    traced, graph_break = guarded_graph(host_code.module, device), graph_break_of(module)
    traced.copied_blocks = notes_on(output, Blocks).copies
    obstacles = {
        "it ends at a graph break": graph_break,
        "it runs eagerly": traced.problem,
        "it calls a custom operator": traced.has_custom_operators,
        "it is on a GPU": device != CPU,
        "its backward pass reads Python's objects": watches_values(output),
    }
    problem = next((reason for reason, holds in obstacles.items() if holds), None)
    codes, effects = set(output.tracing_context.traced_code), output.side_effects
    analysis = GraphAnalysis(
        traced,
        host_code,
        graph_break,
        detour_of_frame(),
        touched_objects(),
        functions={(code.co_filename, code.co_name, code.co_firstlineno) for code in codes},
        names={name for code in codes for name in code.co_names},
        changes_objects=any(item.source and effects.is_modified(item) for item in effects.id_to_variable.values()),
        why_not_storable=problem,
    )
    analyses_of(output).append(analysis)
    return analysis


def analyses_of(output: Any) -> list[GraphAnalysis]:
    """DDP cuts one frame's graph into several."""
    return vars(output).setdefault(_ANALYSES, [])  # type: ignore[no-any-return]
