"""What a CUDA graph and a second stream are estimated to gain."""

from typing import Any

from rich.console import Group, RenderableType

from opweave.core.units import format_seconds
from opweave.predict.one_gpu import GpuEstimate
from opweave.reports.tables import plain, summary


class OneGpuReport:
    def __init__(self, estimate: GpuEstimate) -> None:
        self.facts: dict[str, Any] = {
            "estimate": True,
            "step_s": estimate.step_s,
            "cuda_graph_s": estimate.graph_s,
            "two_streams_s": estimate.two_streams_s,
            "cuda_graph_speedup": estimate.step_s / estimate.graph_s,
            "second_stream_speedup": estimate.graph_s / estimate.two_streams_s,
            "kernels": estimate.kernels,
            "weight_gradient_s": estimate.weight_gradient_s,
            "notes": estimate.notes,
        }

    def __rich__(self) -> RenderableType:
        facts = self.facts
        graph, stream = facts["cuda_graph_speedup"], facts["second_stream_speedup"]
        gains = f"a CUDA graph would give {graph:.2f}x, and a second stream {stream:.2f}x on top"
        rows = [
            (
                "traced step",
                f"{format_seconds(facts['step_s'])}, with {facts['kernels']:,} kernels and copies on its main stream",
            ),
            ("CUDA graph", f"{format_seconds(facts['cuda_graph_s'])} (estimate)"),
            ("two streams", f"{format_seconds(facts['two_streams_s'])} (estimate)"),
        ]
        return Group(plain(f"Estimate for one GPU: {gains}.", "bold"), summary(rows, facts["notes"]))
