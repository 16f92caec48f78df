"""A stack of blocks, whose later ones a trace copies. One of them may differ, from the start or from some call on."""

from generator.draft import block, rule
from generator.expressions import changing_rows
from generator.program import Place

_BODIES = (
    "return x + self.act(self.linear(x)) * self.scale",
    "return (self.linear(x) + shared).relu_() * self.scale",
    "return self.act(self.linear(x)) if self.index % self.period else x.sin() + self.linear.bias",
    "return self.linear(x) / (self.index + 1)",
    "return self.norm(self.linear(x)) + F.dropout(x, 0.2, self.training)",
    "return x + self.linear(x).chunk(2, 1)[self.flag].repeat(1, 2) * self.settings['gain']",
    "self.calls += 1\nreturn self.linear(x) * min(self.calls, 3)",
    "log$.append(self.index)\nreturn self.linear(x)",
    "return self.linear(x) @ first$[0].weight if first$ else self.linear(x)",
    "return self.linear(x).tanh() * x.shape[0] ** -0.5 if self.scale else x",
    "return self.linear(x) * (2 if any(self.linear is known for known in first$) else 1)",
    "return self.linear(x) * getattr(self.linear.weight, 'factor', 1)",
    "return self.function(self.linear(x))",
    "with torch.no_grad():\n    mean = x.mean()\nreturn self.linear(x - mean)",
)
_DIFFERENCES = (
    "{one}.scale = 0.25",
    "{one}.scale = 0",
    "{one}.flag = True",
    "{one}.period = 1",
    "{one}.act = nn.Sigmoid()",
    "{one}.act.forward = torch.cos",
    "{one}.settings = dict(gain=2.0)",
    "{one}.settings['gain'] = -1.0",
    "{one}.eval()",
    "{one}.norm.momentum = 0.5",
    "{one}.linear.requires_grad_(False)",
    "{one}.linear.weight = model.blocks$[0].linear.weight",
    "{one}.linear.weight = model.mix",
    "{one}.linear.register_forward_hook(lambda _, __, result: result * 2)",
    "{one}.register_forward_pre_hook(lambda _, given: (given[0] + 1, given[1]))",
    "{one}.forward = lambda x, shared: -x",
    "first$.append({one}.linear)",
    "{one}.linear.weight.factor = 0.5",
    "{one}.function = scaling$(0.25)",
    "{one}.function = torch.Tensor.cos",
    "model.blocks$[-1] = model.blocks$[1]",
    "first$.append(model.blocks$[1].linear)",
)


def _stack(draft):
    members = (
        "self.linear, self.act, self.norm = nn.Linear(4, 4), nn.Tanh(), nn.BatchNorm1d(4)",
        "self.index, self.period, self.scale, self.flag, self.calls = index, 3, 0.5, False, 0",
        f"self.function = {draft.pick('halving$', 'torch.Tensor.sin')}",
        f"self.settings = {draft.pick('settings$', 'dict(gain=0.5)')}",
    )
    draft.add(
        Place.SETTINGS,
        "log$, first$, settings$ = [], [], dict(gain=0.5)",
        "scaling$ = lambda factor: lambda value: value * factor",
        "halving$ = scaling$(0.5)",
        block(
            "class Block$(nn.Module):",
            block("def __init__(self, index):", "super().__init__()", *members),
            block("def forward(self, x, shared):", draft.pick(*_BODIES)),
        ),
    )
    draft.add(Place.LAYERS, "self.blocks$ = nn.ModuleList(map(Block$, range(5)))")
    shared = draft.pick("x", "hidden", "self.mix[0]", "x if number$ < 4 else hidden", "1.0", "number$ // 4")
    draft.add(Place.FORWARD, f"for number$, block$ in enumerate(self.blocks$):\n    hidden = block$(hidden, {shared})")
    return draft.pick(*_DIFFERENCES).format(one=f"model.blocks$[{draft.pick(1, 3, 4, 4)}]")


@rule(2)
def one_block_differs(draft):
    draft.add(Place.SETUP, _stack(draft))


@rule(3)
def one_block_comes_to_differ(draft):
    draft.between_calls(_stack(draft))


@rule()
def one_block_is_changed_in_the_step(draft):
    _stack(draft)
    draft.add(Place.INPUT, f"model.blocks$[3].{draft.pick('scale = 0.125', 'flag = True', 'training = False')}")


@rule(2)
def sizes_change_in_a_model_that_is_slow_to_trace(draft):
    """It is large enough for its sizes to be watched, and for a rare shape to get no trace."""
    draft.add(Place.LAYERS, "self.deep$ = nn.ModuleList(nn.Linear(4, 4) for _ in range(12))")
    body = draft.pick("layer$(hidden).tanh()", "layer$(hidden).sin() / hidden.shape[0]", "F.dropout(layer$(x), 0.3)")
    draft.add(Place.FORWARD, f"for layer$ in self.deep$:\n    hidden = hidden + 0.25 * {body}")
    if draft.chance(0.5):
        draft.add(Place.ROWS, changing_rows(draft))
    else:
        draft.add(Place.ROWS, f"rows = {draft.pick(2, 3, 9)} if {draft.sometimes()} else 6")


@rule()
def one_cell_for_all_time_steps(draft):
    draft.add(Place.LAYERS, f"self.cell$ = nn.{draft.pick('GRUCell', 'RNNCell')}(4, 4)")
    given = draft.pick("x", "hidden", "x * time$")
    draft.add(Place.FORWARD, f"for time$ in range(5):\n    hidden = self.cell$({given}, hidden)")
