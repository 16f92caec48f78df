"""The optimizer's settings, state and methods, changed inside the step and between calls."""

from generator.draft import block, rule
from generator.expressions import Expressions
from generator.program import Place

ANOTHER_UPDATE = "optimizer.zero_grad()", "F.mse_loss(model(x), -y).backward()", "optimizer.step()"


def _setting(draft):
    return f'optimizer.param_groups[{draft.pick(0, -1)}]["{draft.pick("lr", "lr", "weight_decay")}"]'


@rule(2)
def setting_in_the_step(draft):
    setting, rate = _setting(draft), Expressions(draft, from_tensors=0.05).mild()
    change = draft.pick(f"{setting} = 0.05 * {rate}", f"{setting} = 0.05 * {rate}", f"{setting} *= 0.9")
    draft.add(draft.place_in_step(), change)


@rule(3)
def several_updates(draft):
    """Changes of a setting, and a return to its first value, in any order with the updates."""
    setting = _setting(draft)
    change = f"{setting} = " + draft.pick("usual$ * 2", "usual$ / 4", "0.02", "0.0")
    statements = [change, f"{setting} = usual$"]
    for update in ("optimizer.step()", "\n".join(ANOTHER_UPDATE))[: draft.pick(1, 2, 2)]:
        statements.insert(draft.random.randint(0, len(statements)), update)
    draft.add(Place.UPDATE, f"usual$ = {setting}", *statements)


@rule(2)
def setting_between_calls(draft):
    group = "optimizer.param_groups[0]"
    if draft.chance(0.5):
        draft.add(
            Place.BEFORE_CALL, f'{group}["lr"] = {draft.pick("0.1 / (call + 1)", "np.float64(0.05) * 0.9**call")}'
        )
        return
    key, value = draft.pick(("lr", 0), ("weight_decay", 0.1), ("maximize", True), ("momentum", 0.0), ("eps", 0.01))
    draft.between_calls(f'{group}["{key}"] = {value}')


@rule(1.5)
def scheduler(draft):
    kind = draft.pick("StepLR(optimizer, 2, 0.5)", "CosineAnnealingLR(optimizer, 8)", "LinearLR(optimizer)")
    draft.add(Place.SETUP, f"scheduler$ = torch.optim.lr_scheduler.{kind}")
    draft.add(draft.pick(Place.AFTER_UPDATE, Place.AFTER_CALL, Place.AFTER_CALL), "scheduler$.step()")
    if draft.chance(0.3):
        draft.add(Place.AFTER_UPDATE, draft.keep("scheduler$.get_last_lr()[0]"))


@rule(2)
def optimizer_state(draft):
    each_tensor = "for state$ in optimizer.state.values():\n    for key$ in state$.keys() - {'step'}:\n        "
    change = draft.pick(
        "optimizer.state.clear()",
        "optimizer.state.pop(model.head.weight, None)",
        each_tensor + "state$[key$].mul_(0.5)",
        each_tensor + "state$[key$] = state$[key$] * 0.5",
        "optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))",
    )
    if draft.chance(0.7):
        draft.between_calls(change)
    else:
        draft.add(Place.AFTER_UPDATE, change)


@rule()
def reads_the_optimizer(draft):
    read = draft.pick(
        _setting(draft),
        "len(optimizer.state)",
        "[value.sum() for value in optimizer.state.get(model.head.bias, dict()).values()]",
    )
    draft.add(draft.place_in_step(), draft.keep(read))


@rule(1.5)
def wrapped_method(draft):
    method = draft.pick("step", "zero_grad")
    calls_it = draft.pick("return usual$(*args, **kwargs)", "return usual$(*args, **kwargs)", "return None")
    wrapper = block("def wrapper$(*args, **kwargs):", "calls$.append(1)", calls_it)
    draft.add(Place.SETUP, "calls$ = []", f"usual$ = optimizer.{method}", wrapper)
    draft.between_calls(f"optimizer.{method} = wrapper$")


@rule()
def second_optimizer(draft):
    draft.add(
        Place.SETUP, "gain$ = nn.Parameter(torch.ones(3, dtype=dtype))", "other$ = torch.optim.Adam([gain$], 0.1)"
    )
    draft.add(Place.LOSS, "loss = loss + (out * gain$).square().mean()")
    draft.add(Place.AFTER_UPDATE, "other$.step()", "other$.zero_grad()")


@rule(0.5)
def step_with_a_closure(draft):
    again = "optimizer.zero_grad()", "again = F.mse_loss(model(x), y)", "again.backward()", "return again.detach()"
    draft.add(Place.UPDATE, block("def closure$():", *again), draft.keep("optimizer.step(closure$)"))
