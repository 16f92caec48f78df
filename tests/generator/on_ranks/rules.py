"""What only a program on several ranks does. The programs also have `rank` and `dist`."""

from generator.draft import Rule, block
from generator.program import Place

RULES: list[Rule] = []


def rule(weight=1.0):
    def register(write):
        RULES.append(Rule(write.__name__, "ranks", write, weight))
        return write

    return register


def _collective(draft, own):
    """Statements that leave in `shared$` something of the same shape as `own`."""
    copy = f"shared$ = {own}{draft.pick('.detach().clone()', ' * 1', '.sin()')}"
    functional = "torch.distributed._functional_collectives"
    return draft.pick(
        f"{copy}\ndist.all_reduce(shared$, {draft.pick('dist.ReduceOp.SUM', 'dist.ReduceOp.MAX')})",
        f"{copy}\nwork$ = dist.all_reduce(shared$, async_op=True)\n{draft.keep('x.sum()')}\nwork$.wait()\ndel work$",
        f"{copy}\ndist.broadcast(shared$, {draft.pick(0, 1)})",
        f"parts$ = [torch.zeros_like({own}) for _ in range(2)]\ndist.all_gather(parts$, {own})\n"
        f"parts$[rank] = {own}\nshared$ = parts$[0] * parts$[1]",
        f"shared$ = {own}.new_zeros(2 * {own}.numel())\ndist.all_gather_into_tensor(shared$, {own}.detach())\n"
        f"shared$ = shared$.view(2, -1).prod(0).view_as({own})",
        f"shared$ = torch.distributed.nn.functional.all_reduce({own})",
        f"shared$ = sum(torch.distributed.nn.functional.all_gather({own}))",
        f"shared$ = {functional}.all_reduce({own}.detach(), 'sum', dist.group.WORLD).wait()",
        f"shared$ = torch.zeros_like({own})\nsent$ = {own}.detach().clone()\n"
        "transfers$ = dist.isend(sent$, 1 - rank), dist.irecv(shared$, 1 - rank)\n"
        "transfers$[0].wait(), transfers$[1].wait()\ndel transfers$",
    )


@rule(4)
def collective_in_the_loss(draft):
    use = draft.pick(
        "loss = loss + (out * shared$).mean()",
        "loss = loss * (1 + shared$.square().mean())",
        "loss = loss + shared$.detach().mean()",
        draft.keep("shared$.detach()"),
    )
    draft.add(Place.LOSS, "own$ = out.tanh().mean(0)", _collective(draft, "own$"), use)


@rule(2)
def collective_in_the_model(draft):
    draft.add(Place.FORWARD, "own$ = hidden.mean(0)", _collective(draft, "own$").replace('seen["', 'dict()["'))
    draft.add(Place.FORWARD, "hidden = hidden - shared$ / 4")


@rule()
def collective_in_the_backward_pass(draft):
    draft.add(
        Place.SETTINGS,
        """
        class Summing$(torch.autograd.Function):
            @staticmethod
            def forward(ctx, own):
                return own * 1

            @staticmethod
            def backward(ctx, gradient):
                total = gradient.clone()
                dist.all_reduce(total)
                return total
        """,
    )
    draft.add(Place.FORWARD, "hidden = hidden + Summing$.apply(hidden.mean(0))")


@rule()
def logged_loss(draft):
    place = draft.pick(Place.LOSS, Place.AFTER_UPDATE)
    draft.add(place, "total$ = loss.detach().clone()", "dist.all_reduce(total$)", draft.keep("total$ / 2"))


@rule(2)
def seeds_by_rank(draft):
    draft.add(draft.pick(Place.SETTINGS, Place.SETUP), "torch.manual_seed(rank)")


def _with_a_buffer(draft):
    """Returns it."""
    if draft.chance(0.5):
        draft.add(Place.LAYERS, "self.norm$ = nn.BatchNorm1d(4)")
        draft.add(Place.FORWARD, "hidden = self.norm$(hidden)")
        return "norm$.running_mean"
    draft.add(Place.LAYERS, 'self.register_buffer("level$", torch.zeros(4))')
    update = draft.pick("self.level$.lerp_(x.mean(0), 0.5)", "self.level$ = self.level$ / 2 + x.mean(0)")
    draft.add(Place.FORWARD, block("if self.training:", update), "hidden = hidden + self.level$")
    return "level$"


@rule(3)
def evaluation(draft):
    _with_a_buffer(draft)
    evaluate = "scores$.append(compiled.evaluate(*batch$))"
    draft.add(Place.SETUP, "scores$ = []")
    draft.add(Place.AFTER_CALL, "batch$ = <BATCH_OF_CALL>")
    statements = draft.pick(*[("was$ = model.training", "model.eval()", evaluate, "model.train(was$)")] * 3, [evaluate])
    draft.add(Place.AFTER_CALL, block(f"if {draft.sometimes()}:", *statements))


@rule(2)
def changed_buffer(draft):
    buffer = f"model.{_with_a_buffer(draft)}"
    change = draft.pick(f"{buffer}.add_(rank + 1)", f"{buffer}.data.zero_()", f"{buffer} = {buffer} + rank")
    ranks = draft.pick((0, 1), (0,), (1,))
    draft.between_calls("compiled.synchronize()", block(f"if rank in {ranks}:", change))


@rule(2)
def ranks_own_tensor(draft):
    name = draft.pick("head.bias", _with_a_buffer(draft))
    draft.add(Place.SETUP, f"model.{name}.data.add_(rank)", f"model._ddp_params_and_buffers_to_ignore = [{name!r}]")


@rule(2)
def new_layer(draft):
    layer = draft.pick("nn.Linear(4, 4)", "nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))")
    draft.add(Place.LAYERS, f"self.late$ = {draft.pick('nn.Identity()', 'nn.Linear(4, 4)')}")
    draft.add(Place.FORWARD, "hidden = self.late$(hidden)")
    then = draft.pick(
        "optimizer.add_param_group(dict(params=model.late$.parameters()))", "model.late$.requires_grad_(False)", "pass"
    )
    draft.between_calls("torch.manual_seed(call + rank)", f"model.late$ = {layer}.to(dtype)", then)


@rule()
def layer_of_one_rank(draft):
    draft.add(Place.LAYERS, "self.rare$ = nn.Linear(4, 4)")
    draft.add(Place.SETUP, "model.uses$ = False")
    draft.add(Place.BEFORE_CALL, f"model.uses$ = call % {draft.pick(2, 3)} == rank")
    draft.add(Place.FORWARD, block("if self.uses$:", "hidden = self.rare$(hidden)"))


@rule()
def batches_of_other_sizes(draft):
    draft.add(Place.ROWS, draft.pick("rows = 4 + rank", "rows = 3 + call * (rank + 1) % 3"))


@rule(2)
def restart(draft):
    draft.between_calls(
        draft.pick(
            "optimizer.state.clear()",
            "optimizer.state = collections.defaultdict(dict)",
            "optimizer.state[model.head.weight].clear()",
            "optimizer.state[model.head.weight] = dict()",
        )
    )


@rule(2)
def update_across_parameters(draft):
    across = draft.pick(
        "nn.utils.clip_grad_norm_(members, 0.1)",
        "[each.grad.div_(1 + len(members)) for each in members if each.grad is not None]",
    )
    members = 'members = [each for group in self.param_groups for each in group["params"]]'
    if draft.chance(0.5):
        step = block("def step(self, closure=None):", members, across, "return super().step()")
        made = "optimizer = Across$(model.parameters(), lr=0.1, momentum=0.5)"
        draft.add(Place.OPTIMIZER, block("class Across$(torch.optim.SGD):", step), made)
    else:
        draft.add(Place.SETUP, block("def across$(self, *_):", members, across))
        draft.between_calls("optimizer.register_step_pre_hook(across$)")


@rule()
def average_of_weights(draft):
    draft.add(Place.SETUP, "mean$ = model.mix.detach().clone()")
    draft.add(Place.AFTER_CALL, f"mean$.lerp_(model.mix{draft.pick('.detach()', '.data')}, 0.5)")
