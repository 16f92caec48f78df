"""Closures and classes of the program's own, through which the step changes and reads Python's objects."""

from generator.draft import block, rule
from generator.expressions import Expressions
from generator.program import Place
from generator.rules.containers import Container

# Definitions with <work> in them, and a statement that makes it run.
CARRIERS = (
    ("def helper$():\n    <work>", "helper$()"),
    ("def outer$():\n    def inner():\n        <work>\n    return inner", "outer$()()"),
    ("def helper$(_):\n    <work>\nbound$ = functools.partial(helper$, 1)", "bound$()"),
    ("def items$():\n    yield 1\n    <work>\n    yield 2", "sum(items$())"),
    ("class Tool$:\n    def use(self):\n        <work>", "Tool$().use()"),
    ("class Tool$:\n    def __init__(self):\n        <work>", "Tool$()"),
    ("class Tool$:\n    def __call__(self):\n        <work>\ntool$ = Tool$()", "tool$()"),
    ("class Tool$:\n    @staticmethod\n    def use():\n        <work>", "Tool$.use()"),
    (
        "class Tool$:\n    @property\n    def size(self):\n        <work>\n        return 1\ntool$ = Tool$()",
        "tool$.size",
    ),
    ("class Tool$:\n    def __getitem__(self, key):\n        <work>\ntool$ = Tool$()", "tool$[0]"),
    (
        "class Scope$:\n    def __enter__(self):\n        <work>\n    def __exit__(self, *error):\n        pass",
        "with Scope$():\n    loss = loss * 1",
    ),
    (
        "class Scope$:\n    def __enter__(self):\n        pass\n    def __exit__(self, *error):\n        <work>",
        "with Scope$():\n    loss = loss * 1",
    ),
    (
        "@contextlib.contextmanager\ndef scope$():\n    try:\n        yield\n    finally:\n        <work>",
        "with scope$():\n    loss = loss * 1",
    ),
)


@rule(4)
def effect_through_a_carrier(draft):
    definition, use = draft.pick(*CARRIERS)
    place = draft.place_in_step()
    if draft.chance(0.6):
        work = Container(draft).change(key="'b'")
    else:
        draft.add(Place.SETUP, f"count$ = {draft.pick('0', '0.5', 'torch.zeros(())')}")
        work = "global count$; count$ = count$ + 1"
    is_local = "global" not in work and draft.chance(0.25)
    draft.add(place if is_local else Place.SETUP, definition.replace("<work>", work))
    draft.add(place, use)


@rule(1.5)
def meter(draft):
    numbers = Expressions(draft, from_tensors=0.4)
    head = draft.pick("class Meter$:", "@dataclasses.dataclass\nclass Meter$:", "class Meter$(nn.Module):")
    owner = draft.pick("self", "self", "type(self)")
    adding = block("def add(self, value):", "self.total += value", f"{owner}.count += 1", "return self.total")
    draft.add(Place.SETUP, block(head, "total: float = 0.0", "count: int = 0", adding), "meter$ = Meter$()")
    added = f"meter$.add({draft.pick(numbers.real(0), 'loss.detach()')})"
    draft.add(draft.place_in_step(), draft.pick(added, draft.keep(added), draft.keep(f"{added} / meter$.count")))
    if draft.chance(0.3):
        draft.between_calls(draft.pick("meter$ = Meter$()", "meter$.total = 0"))


@rule(2)
def redefined_between_calls(draft):
    draft.add(
        Place.SETUP,
        """
        def make$(factor):
            def scaled(value, shift=0.0):
                return value * factor + shift
            return scaled

        class Shape$:
            gain = 1.0
            def apply(self, value):
                return value * self.gain

        scale$, shape$ = make$(0.5), Shape$()
        """,
    )
    draft.add(Place.LOSS, "loss = shape$.apply(scale$(loss))")
    change = draft.pick(
        "scale$ = make$(1.5)",
        "scale$ = torch.tanh",
        "scale$.__defaults__ = (1.0,)",
        "scale$.__closure__[0].cell_contents = 2.0",
        "Shape$.gain = 0.25",
        "shape$.gain = 2",
        "Shape$.apply = lambda self, value: value / 4",
        "shape$.apply = lambda value: value * 2",
    )
    draft.between_calls(change)


@rule()
def autograd_function(draft):
    draft.add(Place.SETUP, "factor$ = dict(now=0.5)")
    factor = draft.pick("ctx.factor", "factor$['now']")
    draft.add(
        Place.SETUP,
        f"""
        class Scaled$(torch.autograd.Function):
            @staticmethod
            def forward(ctx, value):
                ctx.factor = factor$["now"]
                return value.clone()
            @staticmethod
            def backward(ctx, gradient):
                return gradient * {factor}
        """,
    )
    draft.add(Place.LOSS, "loss = Scaled$.apply(loss)")
    if draft.chance(0.4):
        draft.add(Place.LOSS, "factor$['now'] = 2.0 - factor$['now']")
    else:
        draft.between_calls("factor$['now'] += 0.25")


@rule(0.5)
def cached_function(draft):
    draft.add(Place.SETUP, "misses$ = []")
    body = draft.pick("return torch.rand(3) * size", "misses$.append(size); return size / 8", "return [size][0] / 8")
    draft.add(Place.SETUP, block("@functools.lru_cache(maxsize=2)\ndef table$(size):", body))
    draft.add(Place.LOSS, draft.keep(f"y * table$({Expressions(draft).small()} % 3)"))
