"""Hooks on modules, tensors and the optimizer, which come and go."""

from generator.draft import block, rule
from generator.program import Place


def _install(draft, parameters, body, register):
    draft.add(Place.SETUP, "calls$, handles$ = [], []", block(f"def hook$({parameters}):", body))
    statement = f"handles$.append({register}(hook$))"
    if draft.chance(0.5):
        draft.between_calls(statement)
        return
    draft.add(Place.SETUP, statement)
    if draft.chance(0.5):
        draft.between_calls("handles$[0].remove()")


def _module(draft):
    return draft.pick("model", "model.head")


@rule(3)
def forward_hook(draft):
    body = draft.pick(
        "return output * 0.5", "calls$.append(output.detach())", "calls$[:] = [output]", "calls$.append(1)"
    )
    _install(draft, "module, inputs, output", body, f"{_module(draft)}.register_forward_hook")


@rule()
def forward_pre_hook(draft):
    body = draft.pick("return (inputs[0] + 1,)", "calls$.append(len(inputs[0]))", "return F.dropout(inputs[0], 0.2)")
    _install(draft, "module, inputs", body, f"{_module(draft)}.register_forward_pre_hook")


@rule(0.5)
def backward_hook(draft):
    body = draft.pick("calls$.append(outputs[0].sum())", "return (inputs[0] * 2,)")
    _install(draft, "module, inputs, outputs", body, "model.head.register_full_backward_hook")


@rule(2)
def weight_hook(draft):
    if draft.chance(0.6):
        body = draft.pick("return gradient.clamp(-0.1, 0.1)", "calls$.append(gradient.sum())", "return gradient * 2")
        _install(draft, "gradient", body, f"{draft.parameter()}.register_hook")
    else:
        body = draft.pick("weight.grad.mul_(0.5)", "calls$.append(weight.grad.norm())", "weight.grad = None")
        _install(draft, "weight", body, f"{draft.parameter()}.register_post_accumulate_grad_hook")


@rule()
def activation_hook(draft):
    draft.add(Place.SETUP, "calls$ = []")
    hook = draft.pick("lambda gradient: -gradient", "calls$.append", "lambda gradient: calls$.append(gradient.sum())")
    draft.add(Place.LOSS, f"{draft.pick('out', 'loss')}.register_hook({hook})")


@rule(1.5)
def step_hook(draft):
    body = draft.pick(
        "nn.utils.clip_grad_value_(model.parameters(), 0.05)",
        "calls$.append(model.head.bias.detach().clone())",
        "optimizer.param_groups[0]['lr'] *= 0.9",
    )
    _install(draft, "optimizer, args, kwargs", body, f"optimizer.register_step_{draft.pick('pre', 'post')}_hook")
