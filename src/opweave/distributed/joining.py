"""Starts the strategy that a TrainStep was given."""

from dataclasses import replace

from opweave.capture.private_api import moved_api
from opweave.core.errors import OpweaveError
from opweave.distributed.ranks import Ranks, Setup
from opweave.distributed.strategies import DataParallel, ParameterServer, Strategy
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
    if isinstance(strategy, DataParallel):
        from opweave.distributed.replicas import Replicas

        if strategy.shard_optimizer and setup.options["grad_scaler"]:
            raise OpweaveError("shard_optimizer takes no grad_scaler. On a CPU, bfloat16 autocast needs none.")
        is_plain = setup.options["clip_grad_norm"] is None and not setup.options["grad_scaler"]
        return Replicas(setup, strategy, can_defer=is_plain or strategy.shard_optimizer, has_executor=problem is None)
    if setup.options["grad_scaler"]:
        raise OpweaveError(f"{type(strategy).__name__} takes no grad_scaler. On a CPU, bfloat16 autocast needs none.")
    setup.local.has_executor = problem is None
    if isinstance(strategy, ParameterServer):
        return _serve_or_work(setup, strategy)

    from opweave.distributed.split_model import SplitModel

    return SplitModel(replace(setup, options={**setup.options, "having the executor": not problem}), strategy, problem)


def _serve_or_work(setup: Setup, strategy: ParameterServer) -> Ranks:
    from opweave.distributed.parameter_server.member import Serving
    from opweave.distributed.parameter_server.worker import Worker

    peers = Peers(setup.timeout_s, on_cuda=False)
    if (servers := max(peers.gathered(strategy.servers))) >= peers.size:
        peers.close()
        raise OpweaveError(
            f"ParameterServer(servers={servers}) leaves no worker among {peers.size} ranks. Start more ranks."
        )
    return (Serving if peers.rank < strategy.servers else Worker)(setup, strategy, peers)
