"""Odd batches."""

from generator.draft import block, rule
from generator.expressions import changing_rows
from generator.program import Place

POISONS = ("x[0, 0] = math.nan", "y[0, 1] = math.nan", "y[-1, 0] = math.inf", "x[0, 1] = -math.inf")
OUTLIERS = ("x[0] *= 1e4", "y[0, 0] = 1e3", "y *= 50", "x *= 1e-20")


def start_afresh_after_nan(draft):
    """Or else every later call would compare NaN with NaN."""
    draft.add(Place.SETUP, "start$ = copy.deepcopy(model.state_dict())")
    draft.add(
        Place.BEFORE_CALL,
        block(
            "if not all(tensor.isfinite().all() for tensor in model.state_dict().values()):",
            "model.load_state_dict(start$, strict=False)",
            "optimizer.zero_grad()",
            block(
                "for state$ in optimizer.state.values():",
                block("for tensor$ in filter(torch.is_tensor, state$.values()):", "tensor$.nan_to_num_(0, 0, 0)"),
            ),
        ),
    )


def spoil_a_batch(draft):
    start_afresh_after_nan(draft)
    draft.between_calls(draft.pick(*POISONS, *POISONS, *OUTLIERS), place=Place.BATCH)


@rule(3)
def bad_batch(draft):
    spoil_a_batch(draft)


@rule(2)
def whole_numbers(draft):
    draft.add(Place.BATCH, draft.pick("x, y = x.round(), y.round()", "x, y = x.sign(), (y * 3).floor()"))


@rule()
def degenerate_batch(draft):
    draft.between_calls(draft.pick("x.zero_()", "y.fill_(1)", "x[:] = x[0].clone()", "x, y = x[:1], y[:1]"))


@rule(2)
def changing_batch_size(draft):
    draft.add(Place.ROWS, changing_rows(draft))


@rule()
def other_layout(draft):
    draft.between_calls(
        draft.pick(
            "x = torch.from_numpy(x.detach().double().numpy()).to(x.dtype)",
            "x = x.t().contiguous().t()",
            "x = x.repeat(1, 2)[:, ::2]",
            "x = x[:1].expand(rows, 4)",
            "y = x[:, :3]",
            "x.requires_grad_()",
        )
    )


@rule()
def unfit_batch(draft):
    draft.between_calls(draft.pick("x = x[:, :3]", "x = x.half()", "y = y[:, :2]", "y = None", "x = x.long()"))
