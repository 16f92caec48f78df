"""ParameterServer against plain PyTorch, and with ranks that fail."""

import copy
import io
import os
import signal
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from job import run_ranks, succeed
from networks import NETWORKS, PartlyUsed, Reference, Training, classify
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from twins import FLOAT64

import opweave
from opweave import ParameterServer
from opweave.demo.model import LanguageModel, manual_text, next_character_loss, sample_batch
from opweave.runtime.comm.channel import Channel

CALLS = 45  # Enough to settle, and so to overlap.


def one_worker(rank, network, strategy, options):
    torch.manual_seed(0)
    ours, generator = Training(NETWORKS[network]().double()), torch.Generator().manual_seed(0)
    reference = Reference(ours.model, 1, **options)
    with opweave.TrainStep(ours.model, ours.optimizer, classify, parallel=strategy, strict=True, **options) as step:
        assert step.is_server == (rank < strategy.servers)
        for call in range(1, CALLS + 2):
            ours.model.uses_extra = reference.model.uses_extra = 3 < call <= 6
            expected = reference(*(batch := ours.model.batch(4, generator)))
            if step.is_server:
                continue
            torch.testing.assert_close(step(*batch), expected, **FLOAT64)
            torch.testing.assert_close(step.grad_norm, reference.grad_norm, **FLOAT64)
            if step.updated:
                ours.scheduler.step()
            if call == CALLS - 5:
                ours.assert_equals(reference)  # A checkpoint, with no help from other ranks' code.
        if step.is_server:
            step.serve()
        facts = step.report().to_dict()
    ours.assert_equals(reference)
    assert facts["settled"] and facts["parallel"]["max_staleness"] == 0
    return facts["parallel"]["bytes_by_server"]


def one_worker_cases(rank):
    cases = [
        ("cnn", ParameterServer(2), {}),
        ("tied", ParameterServer(2, order="tac"), {"clip_grad_norm": 0.5}),
        ("unused", ParameterServer(2, order="reverse"), {"accumulate": 2}),
        ("cnn", ParameterServer(2, asynchronous=False, order="tic"), {}),
    ]
    return [one_worker(rank, *case) for case in cases]


def test_one_asynchronous_worker_equals_plain_training_on_every_rank():
    for sizes in succeed(3, one_worker_cases)[0]:
        assert max(sizes) < 1.1 * min(sizes)


class Drifting(nn.Module):
    """Its buffer follows its own rank's batches and affects results, so DDP's broadcast of it matters."""

    def __init__(self):
        super().__init__()
        self.inner, self.batch = (inner := NETWORKS["cnn"]()), inner.batch
        self.register_buffer("centre", torch.zeros(3, 1, 1))

    def forward(self, images):
        self.centre.lerp_(images.mean((0, 2, 3))[:, None, None], 0.5)
        return self.inner(images - self.centre)


def like_ddp(rank, servers):
    dist.init_process_group("gloo")
    workers = dist.new_group(list(range(servers, dist.get_world_size())))
    for network in (Drifting, PartlyUsed):
        torch.manual_seed(0)
        ours, generator = Training(network().double()), torch.Generator().manual_seed(rank)
        reference = Reference(ours.model, 1)
        with opweave.TrainStep(ours.model, ours.optimizer, classify, parallel=ParameterServer(servers, False)) as step:
            if step.is_server:
                step.serve()
            else:
                reference.wrapped = DistributedDataParallel(
                    reference.model, process_group=workers, find_unused_parameters=True
                )
                for _ in range(CALLS):
                    ours.model.uses_extra = reference.model.uses_extra = rank == servers
                    batch = ours.model.batch(3 + rank, generator)
                    torch.testing.assert_close(step(*batch), reference(*batch), **FLOAT64)
                    ours.scheduler.step()
                assert step.settled
        expected = [reference.state()]
        dist.broadcast_object_list(expected, servers)
        ours.assert_equals(reference.load(expected[0]))


@pytest.mark.parametrize(("servers", "workers"), [(1, 3), (2, 2)])
def test_synchronous_training_equals_ddp(servers, workers):
    succeed(servers + workers, like_ddp, servers)


def other_optimizers(rank):
    for make in (torch.optim.Adafactor, torch.optim.NAdam, torch.optim.Adagrad, lambda p: torch.optim.SGD(p, 0.1, 0.9)):
        torch.manual_seed(0)
        model, generator = NETWORKS["cnn"]().double().to(memory_format=torch.channels_last), torch.Generator()
        plain = copy.deepcopy(model)
        optimizer, own = make(model.parameters()), make(plain.parameters())
        step = opweave.TrainStep(model, optimizer, classify, parallel=ParameterServer(2))
        for call in range(6):
            own.zero_grad()
            classify(plain, *(batch := model.batch(4, generator))).backward()
            own.step()
            if call == 1:  # Resuming on every rank, after the step was made.
                model.load_state_dict(plain.state_dict())
                for resumed in (optimizer, own):
                    resumed.load_state_dict(copy.deepcopy(own.state_dict()))
            if call > 1 and not step.is_server:
                step(*batch)
        step.close()
        found, expected = ([a.state_dict(), b.state_dict()["state"]] for a, b in ((model, optimizer), (plain, own)))
        torch.testing.assert_close(found, expected, **FLOAT64)


def test_other_optimizers_resume_and_train_alike_whether_or_not_tensors_are_split():
    succeed(3, other_optimizers)


def learn_the_manual(rank):
    torch.manual_seed(0)
    model, text, generator = LanguageModel(), manual_text(), torch.Generator().manual_seed(rank)
    held_out = sample_batch(text, torch.Generator().manual_seed(99))
    # At 1e-3, stale gradients make Adam overshoot, and the order of the pushes moves the final loss by 0.5.
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    with opweave.TrainStep(model, optimizer, next_character_loss, parallel=ParameterServer()) as step:
        for _ in range(0 if step.is_server else 16 + rank):
            step(*sample_batch(text, generator))
    with torch.no_grad():
        return float(next_character_loss(model.eval(), *held_out)), step.report().to_dict()["parallel"]


def test_four_asynchronous_workers_learn_the_demo():
    losses, facts = zip(*succeed(5, learn_the_manual), strict=True)
    assert len(set(losses)) == 1
    assert losses[0] < 2.9  # From 5.0; knowing the letters' frequencies alone gives 3.1.
    assert facts[0]["pushes"] == sum(own["pushes"] for own in facts[1:]) == 74
    assert 1 < facts[0]["mean_staleness"] <= 3


def with_fault(rank, strategy, fault, culprit):
    warnings.simplefilter("ignore", opweave.OpweaveWarning)
    ours, generator = Training(PartlyUsed().double()), torch.Generator().manual_seed(0)
    step = opweave.TrainStep(
        ours.model, ours.optimizer, classify, parallel=strategy, timeout_s=8 if fault == "stall" else 600
    )
    if step.is_server:
        if rank == culprit:
            signal.setitimer(signal.ITIMER_REAL, 1.0)
        try:
            step.serve()
        except opweave.OpweaveError as error:
            torch.save(ours.state(), io.BytesIO())
            raise opweave.OpweaveError(f"{error} {len(ours.optimizer.state)} states.") from None
    for call in range(0 if step.is_server else 10**6 if culprit < strategy.servers else 8):
        if rank == culprit and call == 4:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif fault == "stall":
                time.sleep(600)
            elif fault == "clamp":
                ours.model.layers[1].weight.detach().clamp_(-0.1, 0.1)
            elif fault == "short":
                break
        step(*ours.model.batch(4, generator))
    step.close()
    return ours.model.layers[1].weight.sum().item(), step.report().to_dict()["parallel"].get("lost_workers")


@pytest.mark.parametrize("fault", ["kill", "stall", "clamp"])
def test_asynchronous_training_goes_on_without_a_worker(fault):
    endings = run_ranks(4, with_fault, ParameterServer(2), fault, 2, limit_s=60, skip=[2] * (fault == "stall"))
    first, second, culprit, other = endings
    assert first.value == second.value == (other.value[0], [2]), endings
    assert fault != "clamp" or "layers.1.weight was changed on a worker" in culprit.error


@pytest.mark.parametrize(
    ("fault", "words"),
    [("kill", "rank 2, a worker, died"), ("stall", "rank 2, a worker, stalled"), ("short", "rank 2 closed after 4")],
)
def test_synchronous_training_stops_and_the_server_can_save(fault, words):
    server, other, _ = run_ranks(3, with_fault, ParameterServer(1, False), fault, 2, limit_s=60, skip=[2])
    assert words in server.error and "9 states" in server.error, server.trace
    assert words in other.error, other.trace


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_dead_server_is_named_by_every_other_rank(culprit):
    endings = run_ranks(4, with_fault, ParameterServer(2), "kill", culprit, limit_s=45)
    for rank, ending in enumerate(endings):
        assert rank == culprit or f"because rank {culprit}, a server, died" in ending.error, ending.trace


def misuse(rank):
    ours = Training(PartlyUsed().double())
    with pytest.raises(opweave.OpweaveError, match="leaves no worker"):
        opweave.TrainStep(ours.model, ours.optimizer, classify, parallel=ParameterServer(2))
    step = opweave.TrainStep(ours.model, ours.optimizer, classify, parallel=ParameterServer())
    if not step.is_server:
        with pytest.raises(opweave.OpweaveError, match="Only a ParameterServer's first ranks"):
            step.serve()
        ours.model.load_state_dict(PartlyUsed().state_dict())
    with pytest.raises(opweave.OpweaveError, match="rank 1 was changed on a worker"):
        step.serve() if step.is_server else step(*ours.model.batch(4, None))


def test_misuse_is_refused():
    succeed(2, misuse)


def pass_a_state(rank):
    torch.distributed.init_process_group("gloo")
    channel = Channel(torch.distributed.new_group([0, 1]), 1 - rank)
    image = torch.randn(4, 8, 8, 8)
    state = [image, image.bfloat16(), image.to(memory_format=torch.channels_last), image[1:3], torch.ones(2), "text"]
    if rank == 0:
        channel.send(state, in_place=True)
        channel.finish_sending()
        return channel.receive()
    arrived = channel.receive()
    torch.testing.assert_close(arrived[:-1], state[:-1], rtol=0, atol=0, check_stride=True)
    channel.say_last_words(arrived[-1])
    return None


def test_tensors_that_are_sent_in_place_arrive_whole():
    assert succeed(2, pass_a_state) == ["text", None]
