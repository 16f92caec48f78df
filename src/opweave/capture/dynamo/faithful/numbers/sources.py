"""Has Dynamo's bytecode and guards work out a term: as an input of the graph, or as a result of the function."""

import dataclasses
from typing import Any

import torch
from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.source import GlobalSource
from torch._dynamo.variables.builder import GraphArg, TrackedFake
from torch._guards import GuardSource, Source
from torch.fx.experimental.symbolic_shapes import DimDynamic

from opweave.capture.dynamo.faithful.numbers.terms import Given, Term, calculation_of


@dataclasses.dataclass(frozen=True)
class _CalculatedSource(Source):
    calculation: GlobalSource
    origins: tuple[Any, ...] = dataclasses.field(compare=False)

    @property
    def guard_source(self) -> GuardSource:
        return GuardSource.LOCAL

    @property
    def _name_template(self) -> str:
        return f"{self.calculation.name}({', '.join(origin.name for origin in self.origins)})"

    def reconstruct(self, codegen: Any) -> None:
        codegen.add_push_null(lambda: self.calculation.reconstruct(codegen))
        for origin in self.origins:
            codegen(origin)
        codegen.extend_output(create_call_function(len(self.origins), False))


def source_of(tx: Any, term: Term) -> Any:
    if isinstance(term, Given):
        return term.origin
    calculate, origins = calculation_of([term])
    name = tx.output.install_global_by_id("__opweave_number", torch.compiler.disable(calculate))
    return _CalculatedSource(GlobalSource(name), tuple(origins))


def graph_input(tx: Any, source: Any, value: int | float) -> Any:
    """Returns its proxy. It is a bare symbol, so that Dynamo guards whatever a result's shape makes of it."""
    shapes, tracer = tx.output.shape_env, tx.output.root_tracer
    symbol = shapes.create_unspecified_symbol(value, source=source, dynamic_dim=DimDynamic.DYNAMIC)
    create = shapes.create_symintnode if type(value) is int else shapes.create_symfloatnode
    example = create(symbol, hint=value, source=source)
    proxy = tracer.create_graph_input(f"number_{symbol}", type(example), example, source=source)
    proxy.node.meta["grapharg"] = GraphArg(source, example, False, None, is_tensor=False, example_strong_ref=example)
    tx.output.tracked_fakes.append(TrackedFake(example, source, None))
    return proxy
