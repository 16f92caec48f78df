"""What GPUs reach of their data sheets, and what launches and messages cost. It is a part of the calibration file."""

import msgspec


class GpuCosts(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """The defaults stand in until runs have been fitted. A share is of the cluster's figure."""

    product_share: float = 0.8  # For a very large product.
    product_side: float = 150.0  # The rate halves where the reciprocals of its three sides add up to this one's.
    attention_share: float = 0.35  # For fused attention.
    memory_share: float = 0.6
    update_share: float = 0.5  # Of the memory's bandwidth, in the optimizer.
    kernel_s: float = 1e-5  # The GPU's time for an operator of no size.
    launch_s: float = 5e-5  # The host's time for an operator.
    inside_share: float = 0.7  # Of the bandwidth inside a host.
    inside_latency_s: float = 3e-6  # For each turn of a collective.
    network_share: float = 0.8
    network_latency_s: float = 1e-5  # Beyond the cluster's.
    congestion: float = 0.2  # A byte takes this share longer for each doubling of a collective's hosts beyond two.
    blocking: float = 0.5  # The share of a replica's collectives that computing cannot overlap.
    straggling: float = 0.02  # The standard deviation of GPUs' speeds.
    launch_straggling: float = 0.1  # That of hosts' launches, which a tensor-parallel group waits for in every block.
    error: float = 0.3  # The standard deviation of a prediction, as a share.
    kind: str = ""  # Of the GPUs that were fitted.
