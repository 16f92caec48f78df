"""The model changes between calls."""

from generator.draft import rule
from generator.program import Place


@rule(3)
def replaced_layer(draft):
    draft.add(Place.SETUP, "old$ = model.head, model.mix")
    replacement, weight = draft.pick(
        ("model.head = nn.Linear(4, 3).to(dtype)", "model.head.weight"),
        ("model.head = copy.deepcopy(model.head)", "model.head.weight"),
        ("model.head.bias = nn.Parameter(model.head.bias.detach() / 2)", "model.head.bias"),
        ("model.mix = nn.Parameter(torch.eye(4, dtype=dtype))", "model.mix"),
    )
    then = draft.pick("pass", "pass", f"optimizer.add_param_group(dict(params=[{weight}]))")
    draft.between_calls(replacement, then)


@rule(2)
def replaced_function(draft):
    draft.add(Place.LAYERS, "self.activation$ = nn.Tanh()")
    draft.add(Place.FORWARD, "hidden = self.activation$(hidden)")
    new = draft.pick("nn.ReLU()", "nn.Identity()", "nn.Sequential(nn.Tanh(), nn.Dropout(0.2))")
    change = draft.pick(
        f"model.activation$ = {new}",
        f"model.add_module('activation$', {new})",
        f"vars(model)['activation$'] = {new}",
        "model.activation$.forward = torch.sin",
        "model.activation$.__class__ = nn.Sigmoid",
        "Net.forward = lambda self, x: self.head(x @ self.mix)",
    )
    draft.between_calls(change)


@rule(2)
def frozen_weight(draft):
    weight = draft.parameter()
    if draft.chance(0.3):
        draft.add(Place.SETUP, f"{weight}.requires_grad_(False)")
    draft.between_calls(f"{weight}.requires_grad_(not {weight}.requires_grad)")


@rule(2)
def other_mode(draft):
    draft.add(Place.LAYERS, f"self.moody$ = {draft.pick('nn.Dropout(0.3)', 'nn.BatchNorm1d(4)')}")
    draft.add(Place.FORWARD, "hidden = self.moody$(hidden)")
    draft.between_calls(
        draft.pick(
            "model.train(not model.training)", "model.moody$.eval()", "model.moody$.p = model.moody$.momentum = 0.6"
        )
    )


@rule(2)
def rewritten_weight(draft):
    weight = draft.parameter()
    change = draft.pick(
        f"{weight}.data = {weight}.data * 0.5",
        f"{weight}.data.mul_(0.5)",
        f"nn.init.normal_({weight})",
        "model.head.weight.data = model.head.weight.data.t().contiguous().t()",
        "model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)",
        "nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()), model.parameters())",
    )
    draft.between_calls(change)


@rule()
def growing_model(draft):
    draft.add(Place.LAYERS, "self.extra$ = nn.ModuleList()")
    draft.add(Place.FORWARD, "for layer$ in self.extra$:\n    hidden = hidden + layer$(hidden)")
    draft.between_calls(
        "model.extra$.append(nn.Linear(4, 4).to(dtype))",
        "optimizer.add_param_group(dict(params=model.extra$[-1].parameters()))",
    )


@rule()
def work_between_calls(draft):
    work = draft.pick(
        "with torch.no_grad():\n    validation$ = model(torch.ones(5, 4, dtype=dtype))",
        "torch.manual_seed(call)",
        "drawn$ = torch.rand(2)",
    )
    draft.add(Place.FORWARD, "hidden = F.dropout(hidden, 0.2)")
    draft.between_calls(work)
