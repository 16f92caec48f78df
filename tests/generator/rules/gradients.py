"""Gradients that are read, written and deleted, other backward passes, and leaves that the step makes."""

from generator.draft import block, rule
from generator.expressions import Expressions
from generator.program import Place

# {p} is a parameter that has a gradient.
READS = ("{p}.grad", "{p}.grad", "{p}.grad.clone()", "{p}.grad.norm()", "{p}.grad.data", "{p}.grad[0]")
WRITES = (
    *("{p}.grad.mul_(0.5)", "{p}.grad = {p}.grad * 2", "{p}.grad = None", "del {p}.grad", "{p}.grad.zero_()"),
    *("{p}.grad.data.clamp_(-0.1, 0.1)", "{p}.grad += 0.1 * {p}.detach()", "{p}.grad = torch.ones_like({p})"),
    *("{p}.grad[0] = 0", "{p}.grad.add_(torch.randn_like({p}), alpha=0.01)", "{p}.grad.data = {p}.grad.sign()"),
)


def _if_it_has_one(draft, weight, *statements):
    return block(f"if {weight}.grad is not None:", *(statement.replace("{p}", weight) for statement in statements))


@rule(5)
def touched_gradient(draft):
    weight = draft.parameter()
    for _ in range(draft.random.randint(1, 2)):
        statement = draft.pick(draft.keep(draft.pick(*READS)), draft.pick(*WRITES))
        place = draft.pick(Place.GRADIENTS, Place.GRADIENTS, Place.GRADIENTS, Place.AFTER_UPDATE, Place.LOSS)
        draft.add(place, _if_it_has_one(draft, weight, statement))


@rule()
def all_gradients(draft):
    work = draft.pick(
        block("for weight$ in model.parameters():", _if_it_has_one(draft, "weight$", draft.pick(*WRITES))),
        "nn.utils.clip_grad_value_(model.parameters(), 0.1)",
        draft.keep("nn.utils.clip_grad_norm_(model.parameters(), 0.5, norm_type=math.inf)"),
        draft.keep("[weight.grad for weight in model.parameters()]"),
    )
    draft.add(Place.GRADIENTS, work)


@rule()
def gradient_between_calls(draft):
    draft.add(Place.ZERO, "pass")
    draft.add(Place.AFTER_UPDATE, draft.pick("optimizer.zero_grad(set_to_none=False)", "model.zero_grad()", "pass"))
    draft.between_calls(_if_it_has_one(draft, draft.parameter(), draft.pick(*WRITES)))


@rule(1.5)
def other_zeroing(draft):
    each = "for weight$ in model.parameters():\n    "
    zeroing = "optimizer.zero_grad(set_to_none=False)", "model.zero_grad()", each + "weight$.grad = None"
    draft.add(Place.ZERO, draft.pick(*zeroing, each + "del weight$.grad"))
    if draft.chance(0.5):
        draft.add(Place.AFTER_CALL, f"if call == 3:\n    held$ = {draft.parameter()}.grad")


@rule(1.5)
def other_backward(draft):
    backward = draft.pick(
        "loss.backward(retain_graph=True)\n(loss * loss / 8).backward()",
        "loss.backward(torch.full_like(loss, 0.5))",
        "loss.backward(inputs=[model.head.weight])",
        "torch.autograd.backward([loss, model(x).mean()])",
        "(model.head.weight.grad,) = torch.autograd.grad(loss, model.head.weight)",
        "loss.backward()\nloss.backward()",
    )
    draft.add(Place.BACKWARD, backward)


@rule(2.5)
def made_leaf(draft):
    made = draft.pick("x.clone().requires_grad_()", "x.detach().requires_grad_(True)", "(x + 1).requires_grad_()")
    place = draft.pick(Place.LOSS, Place.AFTER_UPDATE)
    draft.add(place, f"leaf$ = {made}", "score$ = model(leaf$).square().mean()")
    if draft.chance(0.5):
        condition = draft.pick("y.sum() > 0", Expressions(draft, from_tensors=0.5).truth())
        draft.add(place, block(f"if {condition}:", "score$ = -score$"))
    if place is Place.AFTER_UPDATE:
        draft.add(place, "score$.backward()", draft.keep(draft.pick("leaf$.grad", "leaf$")))
    elif draft.chance(0.5):
        draft.add(place, "(slope$,) = torch.autograd.grad(score$, leaf$, create_graph=True)")
        draft.add(place, "loss = loss + slope$.square().sum()")
    else:
        draft.add(Place.SETUP, "leaves$ = dict()")
        draft.add(place, "loss = loss + score$ / 4", "leaves$['latest'] = leaf$")


@rule(0.5)
def retained_gradient(draft):
    draft.add(Place.SETUP, "outputs$ = dict()")
    draft.add(Place.LOSS, "out.retain_grad()", "outputs$['latest'] = out")
    draft.add(Place.GRADIENTS, draft.keep("outputs$.pop('latest').grad"))
