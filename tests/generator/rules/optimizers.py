"""The optimizer."""

from generator.draft import rule
from generator.program import Place

NATIVE = (
    "SGD({}, lr=0.1, momentum=0.9)",
    "SGD({}, lr=0.05, momentum=0.5, nesterov=True, weight_decay=0.01)",
    "SGD({}, lr=0.1, momentum=0.9, dampening=0.5, foreach=True)",
    "Adam({}, lr=0.01)",
    "Adam({}, lr=0.01, amsgrad=True, weight_decay=0.1)",
    "AdamW({}, lr=0.02, betas=(0.8, 0.9))",
    "AdamW({}, lr=0.01, maximize=True)",
    "RMSprop({}, lr=0.01, momentum=0.5, centered=True)",
    "Adagrad({}, lr=0.05, lr_decay=0.1)",
)
OTHERS = ("Adamax({}, lr=0.01)", "NAdam({}, lr=0.01)", "Adadelta({})", "Adam({}, lr=torch.tensor(0.01))")
PARAMETERS = (
    *("model.parameters()",) * 4,
    "model.head.parameters()",
    "[dict(params=[p for p in model.parameters() if p.ndim > 1]), dict(params=[model.head.bias], lr=0.03)]",
)


@rule(8)
def common_optimizer(draft):
    draft.add(Place.OPTIMIZER, "optimizer = torch.optim." + draft.pick(*NATIVE).format(draft.pick(*PARAMETERS)))


@rule()
def other_optimizer(draft):
    draft.add(Place.OPTIMIZER, "optimizer = torch.optim." + draft.pick(*OTHERS).format(draft.pick(*PARAMETERS)))


@rule(0.5)
def optimizer_subclass(draft):
    method, arguments = draft.pick(("step", "closure=None"), ("zero_grad", "set_to_none=True"))
    draft.add(
        Place.OPTIMIZER,
        f"""
        class Decaying(torch.optim.SGD):
            def {method}(self, {arguments}):
                self.param_groups[0]["lr"] *= 0.9
                return super().{method}({arguments.partition("=")[0]})

        optimizer = Decaying(model.parameters(), lr=0.1, momentum=0.5)
        """,
    )
