"""Tensor expressions that become generated loops: element-wise operators, broadcasts, views, gathers and reductions."""

from generator.draft import rule
from generator.program import Place

# Each gives a matrix with `hidden`'s shape. {a} and {b} are such matrices too.
FORMS = (
    *("({a} + {b})", "({a} * {b})", "({a} - 0.3 * {b})", "({a} / ({b}.abs() + 1))", "torch.addcmul({a}, {b}, x)"),
    *("{a}.tanh()", "{a}.sigmoid()", "F.silu({a})", "F.gelu({a})", "F.softplus({a})", "{a}.sin()", "{a}.erf()"),
    *("({a}.square() + 1).rsqrt()", "({a}.abs() + 1).log()", "(({a}.abs() + 0.5) ** 1.5)", "{a}.clamp(-0.5, 0.8)"),
    *("torch.where(x > 0, {a}, {b})", "{a}.masked_fill((x < -1) | (x > 1), 2)", "({a} * (x > 0))"),
    *("{a}.float().to(x.dtype)", "{a}.double().exp().to(x.dtype).log1p()", "({a} + (x > 0).long() * 2)"),
    *("({a} - {b}.mean(1, keepdim=True))", "({a} - {b}.mean(0))", "({a} * {b}.mean())", "({a} + {b}.sum(1)[:, None])"),
    *("({a} - {b}.amax(1, keepdim=True))", "({a} + {b}[0])", "({a} * {b}[:, 1:2])", "({a} + self.mix[:, 0])"),
    *("{a}.softmax(1)", "{a}.log_softmax(0)", "F.layer_norm({a}, [4], self.mix[0])", "F.rms_norm({a}, [4], eps=0.1)"),
    *("{a}.reshape(-1, 2).softmax(1).view(-1, 4)", "{a}.T.contiguous().T", "{a}.flip(0)", "({a} @ self.mix)"),
    *("({a} + F.embedding(x.argmax(1), self.mix))", "{a}.index_select(0, x[:, 0].argsort())"),
    *("{a}.clone().mul_({b})", "({a} + 1).add_({b}, alpha=0.5).tanh_()", "torch.cat([{a}[:, 2:], -{b}[:, :2]], 1)"),
    *("F.pad({a}, (1, -1), value=0.5)", "F.pad({a}[:, ::2] * {b}[:, 1:3], (0, 2))", "torch.cat([{a}, {b}])[1::2]"),
    *("torch.stack([{a}[:, i % 3] * {b}[:, i] for i in range(4)], 1)", "F.group_norm({a}, 1, self.mix[0], eps=0.1)"),
    "F.batch_norm(torch.cat([{a}, {b}]), None, None, self.mix[1], training=True, eps=0.1)[::2]",
)


def _matrix(draft, depth):
    if not depth:
        return draft.pick("hidden", "hidden", "x")
    return draft.pick(*FORMS).format(a=_matrix(draft, depth - 1), b=_matrix(draft, draft.random.randrange(depth)))


@rule(3)
def tensor_expression(draft):
    draft.add(Place.FORWARD, f"hidden = hidden + {_matrix(draft, draft.pick(2, 3, 4))}")


@rule()
def writes_to_some_columns(draft):
    columns = draft.pick(":2", "::2", "1:", "3")
    draft.add(
        Place.FORWARD,
        f"mixed$ = {_matrix(draft, 1)} * 2",
        f"mixed$[:, {columns}] {draft.pick('=', '+=')} {_matrix(draft, 2)}[:, {columns}]",
        "hidden = hidden * mixed$.tanh()",
    )
