"""Random programs with views, in-place writes and dropout; and random valid plans."""

import torch
from torch import nn
from torch.nn import functional as F

from opweave.core.plan import Plan

SHAPE = (2, 4, 4, 4)


def write_slice(model, a, b):
    result = a.clone()
    result[:, 1:3] = b[:, :2]
    return result


def write_through_view(model, a, b):
    result = (a + b).contiguous()
    earlier = result + 1
    result.transpose(2, 3)[:, :, ::2].mul_(0.5)
    result.view(2, -1)[:, :5].add_(1)
    return result - earlier


def write_buffer(model, a, b):
    before = a + model.total
    model.total[:, :2].mul_(0.5).add_(b.detach()[:, 2:].tanh())
    return before + model.total


def chunks(model, a, b):
    left, right = a.chunk(2, 1)
    return torch.cat([right, left * b[:, :2]], 1)


OPERATIONS = [
    write_slice,
    write_through_view,
    write_buffer,
    chunks,
    lambda model, a, b: model.conv(a),
    lambda model, a, b: model.conv(a) + model.conv(b).relu_(),
    lambda model, a, b: model.norm(model.conv(a)),
    lambda model, a, b: model.linear(a),
    lambda model, a, b: (a @ model.linear.weight.t()).tanh(),
    lambda model, a, b: a * b.sigmoid(),
    lambda model, a, b: a.permute(0, 3, 1, 2),
    lambda model, a, b: a[:, :1].expand(SHAPE) + b,
    lambda model, a, b: a.reshape(8, 16).softmax(1).view(SHAPE),
    lambda model, a, b: a - b.mean((2, 3), keepdim=True),
    lambda model, a, b: F.dropout(a, 0.3),
    lambda model, a, b: F.dropout(model.conv(a), 0.3, inplace=True),
    lambda model, a, b: F.dropout2d(a, 0.3),
    lambda model, a, b: a + torch.randn_like(b),
    lambda model, a, b: F.max_pool2d(a, 3, 1, 1),
    lambda model, a, b: F.group_norm(a, 2),
    lambda model, a, b: a.detach() + b,
]


class RandomProgram(nn.Module):
    def __init__(self, generator, operations=OPERATIONS, length=12):
        super().__init__()
        self.conv, self.norm, self.linear = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(SHAPE))
        self.lines = [
            (generator.choice(operations), generator.randrange(known), generator.randrange(known))
            for known in range(2, 2 + length)
        ]

    def forward(self, x):
        values = [x, self.conv(x)]
        for operation, a, b in self.lines:
            values.append(operation(self, values[a], values[b]))
        return sum(value.sin().mean() for value in values), values[-1]


def random_plan(graph, topology, generator):
    waiting = [len(predecessors) for predecessors in graph.predecessors]
    ready, order = [op for op, count in enumerate(waiting) if not count], []
    while ready:
        order.append(ready.pop(generator.randrange(len(ready))))
        for successor in graph.successors[order[-1]]:
            waiting[successor] -= 1
            if not waiting[successor]:
                ready.append(successor)
    lanes = generator.choice([topology.lanes, [lane for lane in topology.lanes if len(lane) == 1]])
    return Plan(tuple(order), tuple(generator.choice(lanes) for _ in order), "random")


class RandomTrainer(nn.Module):
    """Its step is a random series of backward passes, updates and other work on two random programs."""

    def __init__(self, generator):
        super().__init__()
        self.programs = nn.ModuleList(RandomProgram(generator, length=4) for _ in range(2))
        kinds = [torch.optim.Adam, torch.optim.RMSprop, lambda *given: torch.optim.SGD(*given, momentum=0.9)]
        self.optimizers = [generator.choice(kinds)(program.parameters(), 0.01) for program in self.programs]
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["eps"] = 1e-3  # Or it would blow up a gradient that is zero in theory.
        self.actions = [
            (action, generator.randrange(2))
            for _ in range(3)
            for action in (generator.choice(_PASSES), *generator.sample(_AFTER_A_PASS, 3))
        ]
        self.log, self.calls = [], 0

    def batch(self, _):
        return [torch.randn(SHAPE)]

    def step(self, x):
        for action, number in self.actions:
            action(self, self.programs[number], self.programs[1 - number], self.optimizers[number], x)


def _alone(trainer, own, other, optimizer, x):
    (loss := own(x)[0]).backward()
    trainer.log.append(loss.item())


def _through_both(trainer, own, other, optimizer, x):
    own(other(x)[1].tanh())[0].backward()


def _with_a_penalty(trainer, own, other, optimizer, x):
    probe = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(own.linear(own.conv(probe).tanh()).sum(), probe, create_graph=True)
    slope.square().mean().backward()


def _follow(trainer, own, other, optimizer, x):
    with torch.no_grad():
        own.conv.weight.lerp_(other.conv.weight, 0.1)


_PASSES = [_alone, _through_both, _with_a_penalty]
_AFTER_A_PASS = [
    _follow,
    lambda trainer, own, other, optimizer, x: optimizer.step(),
    lambda trainer, own, other, optimizer, x: trainer.optimizers[0].step(),
    lambda trainer, own, other, optimizer, x: optimizer.zero_grad(),
    lambda trainer, own, other, optimizer, x: own.zero_grad(set_to_none=False),
    lambda trainer, own, other, optimizer, x: nn.utils.clip_grad_norm_(own.parameters(), 0.1),
]
