"""Writes to weights and inputs inside the step, with and without autograd's knowledge."""

from generator.draft import block, rule
from generator.expressions import Expressions
from generator.program import Place


def _write(draft, tensor):
    operation = draft.pick(".clamp_(-0.4, 0.4)", ".mul_(0.9)", ".add_(0.01)", "[0].zero_()")
    return draft.pick(
        f"{tensor}.data{operation}",
        f"{tensor}.data{operation}",
        f"{tensor}.detach(){operation}",
        block("with torch.no_grad():", tensor + operation),
        f"{tensor}.data = {tensor}.data * 0.9",
    )


@rule(3)
def written_weight(draft):
    draft.add(
        draft.pick(Place.INPUT, Place.LOSS, Place.GRADIENTS, Place.AFTER_UPDATE), _write(draft, draft.parameter())
    )


@rule(2)
def graph_held_across_the_call(draft):
    """Its backward pass raises exactly if the step has changed, in autograd's sight, a tensor that it saved."""
    draft.add(Place.SETUP, "side$ = nn.Parameter(torch.ones(3, dtype=dtype))")
    draft.add(draft.place_in_step(), _write(draft, "side$"))
    saved = draft.pick("side$", "side$", "side$", "model.head.bias")
    draft.add(Place.BEFORE_CALL, "probe$ = torch.ones((), requires_grad=True)", f"held$ = (probe$ * {saved}).sum()")
    draft.add(
        Place.AFTER_CALL,
        block("try:", "slope$ = torch.autograd.grad(held$, probe$)"),
        block("except RuntimeError:", "slope$ = None"),
    )


@rule(2)
def averaged_weights(draft):
    rate = draft.pick("0.1", f"{Expressions(draft, from_tensors=0).mild()} / 2")
    update = draft.pick(
        f"mean$.lerp_(weight$, {rate})",
        f"mean$.data.mul_(0.9).add_(weight$.data, alpha={rate})",
        f"mean$.data = 0.9 * mean$.data + {rate} * weight$.data",
        "mean$.copy_(weight$)",
    )
    draft.add(Place.SETUP, "teacher$ = copy.deepcopy(model.head).requires_grad_(False)")
    pairs = "for mean$, weight$ in zip(teacher$.parameters(), model.head.parameters()):"
    draft.add(draft.pick(Place.AFTER_UPDATE, Place.LOSS), block("with torch.no_grad():", block(pairs, update)))
    if draft.chance(0.5):
        draft.add(Place.LOSS, "loss = loss + F.mse_loss(out, teacher$(x))")


@rule()
def written_input(draft):
    write = draft.pick("y.mul_(2)", "y[0] = 0", "y.data.add_(1)", "x.clamp_(-1, 1)", "x.t_().t_()", "y.unsqueeze_(0)")
    draft.add(draft.pick(Place.INPUT, Place.INPUT, Place.LOSS, Place.AFTER_UPDATE), write)


@rule()
def update_by_hand(draft):
    update = draft.pick("weight$ -= 0.1 * weight$.grad", "weight$.data.add_(weight$.grad.sign(), alpha=-0.01)")
    each = block("for weight$ in model.parameters():", block("if weight$.grad is not None:", update))
    draft.add(Place.UPDATE, block("with torch.no_grad():", each))


@rule()
def changed_mode_in_the_step(draft):
    work = draft.pick(
        "model.eval()\n" + block("with torch.no_grad():", draft.keep("model(x)")) + "\nmodel.train()",
        "model.head.requires_grad_(False)\n" + draft.keep("model(x).detach()") + "\nmodel.head.requires_grad_(True)",
        block("with torch.inference_mode():", draft.keep("model(x).t().reshape(-1)")),
        block("with torch.random.fork_rng():", "torch.manual_seed(1)", draft.keep("torch.rand(2)")),
    )
    draft.add(Place.AFTER_UPDATE, work)
