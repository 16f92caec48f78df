"""Changing numbers as arguments of tensor operators, for tensors of several types."""

from generator.draft import rule
from generator.expressions import Expressions
from generator.program import Place

FLOAT_TYPES = ("dtype", "torch.float32", "torch.float32", "torch.float64", "torch.float16", "torch.bfloat16")
OTHER_TYPES = ("torch.int64", "torch.int32", "torch.uint8", "torch.bool")
# {t} is a tensor and {n} a number.
FOR_ANY_TYPE = (
    *(f"{{t}} {operator} {{n}}" for operator in ("+", "*", "/", "<", "==", ">=")),
    *("{n} * {t}", "{n} / {t}", "{t}.sum() * {n}", "torch.add({t}, {t}, alpha={n})", "torch.mul({t}, other={n})"),
    *(
        "{t}.clamp(max={n})",
        "{t}.masked_fill(y > 0, {n})",
        "torch.where(y > 0, {t}, {n})",
        "torch.where(y > 0, {n}, 0)",
    ),
    *("torch.full_like({t}, {n})", "{t}.new_full((2,), {n})", "torch.full((2,), {n})", "torch.tensor({n})"),
    *("torch.tensor([{n}, 1])", "torch.as_tensor({n}) * {t}", "{t}.clone().fill_({n})", "{t} ** {n}"),
)
FOR_FLOATS = (
    *("{t} - {n}", "{n} - {t}", "{n} ** {t}", "{t} % {n}", "{t} // {n}", "{t}.clamp(-1, {n})", "{t}.clamp_min({n})"),
    *("{t}.lerp({t} * 2, {n})", "{t}.addcmul({t}, {t}, value={n})", "F.leaky_relu({t}, {n})", "{t}.nan_to_num({n})"),
    *("F.softmax({t} / {n}, 1)", "F.pad({t}, (1, 0), value={n})", "F.threshold({t}, 0.5, {n})"),
)
UPDATES = (
    *("{s}.add_({t}, alpha={n})", "{s}.sub_({t}, alpha={n})", "{s}.addcmul_({t}, {t}, value={n})", "{s} += {n} * {t}"),
    *("{s}.mul_({n})", "{s}.div_({n})", "{s}.lerp_({t}.to({s}.dtype), {n})", "{s}.clamp_(max={n})", "{s}[0] = {n}"),
    *("torch._foreach_mul_([{s}], {n})", "torch._foreach_mul_([{s}], scalar={n})", "torch._foreach_add_([{s}], {n})"),
    *("torch._foreach_add_([{s}], [{t}], alpha={n})", "torch._foreach_lerp_([{s}], [{t}.to({s}.dtype)], weight={n})"),
)
SIZED = (
    *("x[: {k}]", "x[{k} :].sum(0)", "x[-{k} :]", "x[{k}]", "x[:: {k} + 1]", "x.roll({k}, 0)", "F.pad(x, (0, {k}))"),
    *("x.repeat({k}, 1)", "torch.arange({k})", "x.new_ones({k})", "x.flatten().topk({k}).values", "x.tril({k})"),
    *("x.split({k} + 1)[-1]", "x.sum({k} % 2)", "torch.rand({k})", "torch.linspace(0, 1, {k})"),
)


def _tensor(draft, dtype):
    return f"y.to({dtype})" if dtype in FLOAT_TYPES else f"(y * 3).abs().clamp(max=9).nan_to_num().to({dtype})"


def _number(draft, numbers):
    return draft.pick(numbers.number, numbers.number, numbers.number, numbers.truth)(draft.pick(0, 0, 1))


@rule(4)
def number_in_an_operator(draft):
    numbers, place = Expressions(draft, from_tensors=0.1), draft.place_in_step()
    dtype = draft.pick(*FLOAT_TYPES, *OTHER_TYPES)
    draft.add(place, f"operand$ = {_tensor(draft, dtype)}")
    for _ in range(draft.random.randint(1, 2)):
        form = draft.pick(*FOR_ANY_TYPE, *(FOR_FLOATS if dtype in FLOAT_TYPES else ()))
        draft.add(place, draft.keep(form.format(t="operand$", n=_number(draft, numbers))))


@rule(3)
def number_in_an_update(draft):
    numbers = Expressions(draft, from_tensors=0.1)
    draft.add(Place.SETUP, f"state$ = [torch.ones(3, dtype={draft.pick(*FLOAT_TYPES)})]")
    draft.add(Place.BEFORE_CALL, "state$[0].nan_to_num_(1, 1, 1).clamp_(-9, 9)")
    number = draft.pick(numbers.mild, lambda: numbers.number(0))()
    source = f"y[0].to({draft.pick(*FLOAT_TYPES)})"
    draft.add(draft.place_in_step(), draft.pick(*UPDATES).format(s="state$[0]", t=source, n=number))


@rule()
def number_as_a_size(draft):
    integer = Expressions(draft, from_tensors=0.15).integer(draft.pick(0, 1, 1))
    draft.add(draft.place_in_step(), draft.keep(draft.pick(*SIZED).format(k=f"({integer} % {draft.pick(3, 5, 7)})")))


@rule(2)
def number_under_autograd(draft):
    rate = Expressions(draft, from_tensors=0.05).mild()
    term = draft.pick(
        *("out.clamp(max={})", "out.abs().add(1).pow({})", "out.lerp(y, {})", "F.leaky_relu(out, {})"),
        *("F.dropout(out, {} / 4)", "torch.add(y, out, alpha={})", "torch.where(out > {}, out, 0.0)"),
        *("F.smooth_l1_loss(out, y, beta={})", "F.log_softmax(out / (0.5 + {}), 1)", "out.float() * {}"),
    )
    draft.add(Place.LOSS, f"loss = loss + ({term.format(rate)}).square().mean() / 4")
