"""Starts the strategy that a TrainStep was given."""

from dataclasses import replace

from opweave.capture.private_api import moved_api
from opweave.core.errors import OpweaveError
from opweave.distributed.agreement import names_of_ranks_own
from opweave.distributed.ranks import Ranks, Setup
from opweave.distributed.strategies import DataParallel, ModelParallel, ParameterServer, Pipeline, Strategy
from opweave.runtime.comm.peers import Peers
from opweave.runtime.cpu.build import executor_problem


def join_ranks(strategy: object, setup: Setup) -> Ranks:
    if not isinstance(strategy, Strategy):
        raise OpweaveError(
            "parallel must be opweave.DataParallel(), Pipeline(microbatches), ModelParallel() or ParameterServer(), "
            f"not {strategy!r:.80}."
        )
    if problem := moved_api():
        raise OpweaveError(f"parallel= cannot run: {problem}.")
    problem = executor_problem()  # Building it takes a while, which must not look like a stall.
    described = {key: callable(value) or value for key, value in vars(strategy).items()}
    options = {"parallel": type(strategy).__name__, **{f"parallel's {key}": value for key, value in described.items()}}
    setup = replace(setup, options=options | dict(setup.options))
    if setup.options["grad_scaler"] and (refuser := _refuser_of_scalers(strategy)):
        raise OpweaveError(f"{refuser} takes no grad_scaler. On a CPU, bfloat16 autocast needs none.")
    is_replicated = isinstance(strategy, DataParallel)
    peers = Peers(setup.timeout_s, on_cuda=is_replicated and any(item.is_cuda for item in setup.model.parameters()))
    if refusal := next(
        filter(None, peers.gathered(setup.weights.problem or _misfit(strategy, setup, peers.size))), None
    ):
        peers.close()
        raise OpweaveError(refusal)
    if not is_replicated:
        setup.local.has_executor = problem is None
    if isinstance(strategy, Pipeline | ModelParallel):
        from opweave.distributed.pipeline.split_model import SplitModel

        setup = replace(setup, options={**setup.options, "having the executor": not problem})
        return SplitModel(setup, strategy, peers, problem)
    setup.weights.read_all()
    if isinstance(strategy, DataParallel):
        from opweave.distributed.data_parallel.replicas import Replicas

        is_plain = setup.options["clip_grad_norm"] is None and not setup.options["grad_scaler"]
        return Replicas(
            setup, strategy, peers, can_defer=is_plain or strategy.shard_optimizer, has_executor=not problem
        )

    from opweave.distributed.parameter_server.member import Serving
    from opweave.distributed.parameter_server.worker import Worker

    return (Serving if peers.rank < strategy.servers else Worker)(setup, strategy, peers)


def _refuser_of_scalers(strategy: Strategy) -> str | None:
    if isinstance(strategy, DataParallel):
        return "shard_optimizer" if strategy.shard_optimizer else None
    return type(strategy).__name__


def _misfit(strategy: Strategy, setup: Setup, ranks: int) -> str | None:
    if not isinstance(strategy, DataParallel) and (own := names_of_ranks_own(setup.model)):
        return (
            f"{type(strategy).__name__} keeps one value of each tensor for all ranks, but {min(own)} is in the model's "
            "_ddp_params_and_buffers_to_ignore. Use DataParallel, or take it off that list."
        )
    if isinstance(strategy, ParameterServer) and strategy.servers >= ranks:
        return f"ParameterServer(servers={strategy.servers}) leaves no worker among {ranks} ranks. Start more ranks."
    if isinstance(strategy, Pipeline) and ranks % strategy.replicas:
        return f"Pipeline(replicas={strategy.replicas}) needs a multiple of {strategy.replicas} ranks, not {ranks}."
    return None
