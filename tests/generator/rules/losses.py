"""The criterion."""

from generator.draft import rule
from generator.program import Place


@rule(3)
def criterion(draft):
    loss = draft.pick(
        "F.cross_entropy(out, y.argmax(1))",
        "F.cross_entropy(out, y.argmax(1), ignore_index=0, label_smoothing=0.1)",
        "F.binary_cross_entropy_with_logits(out, (y > 0).to(out.dtype))",
        "F.smooth_l1_loss(out, y)",
        "(out - y).abs().mean()",
        "(out - y).square().sum() / len(x)",
        "((out - y).square() * (y > 0)).sum() / (y > 0).sum().clamp(min=1)",
    )
    draft.add(Place.CRITERION, f"loss = {loss}")


@rule(0.5)
def distribution(draft):
    chance = draft.pick("Normal(out, 1.0).log_prob(y)", "Categorical(logits=out).log_prob(y.argmax(1))")
    draft.add(Place.CRITERION, f"loss = -torch.distributions.{chance}.mean()")


@rule(0.5)
def masked_rows(draft):
    chosen = draft.pick("len(chosen)", "chosen.numel() > 0", "chosen.shape[0] >= 2")
    draft.add(
        Place.CRITERION,
        "chosen = (out - y)[y[:, 0] > 0.5]",
        f"loss = chosen.square().mean() if {chosen} else out.square().mean()",
    )


@rule(1.5)
def selected_by_the_batch(draft):
    mask = draft.pick("y[:, 0] > 0", "(y[:, 0] > -1) & ~(x[:, 1] > 1)", "(y > 1).any(1)", "y > 0")
    selected = draft.pick(
        "out[mask$] - y[mask$]",
        "out[torch.where(mask$)] - y[mask$.nonzero(as_tuple=True)]",
        "torch.cat([out[mask$], y[~mask$] * out[~mask$]])",
        "out[mask$] * out[mask$].size(0)",
        "out[mask$].max()",
    )
    draft.add(Place.CRITERION, f"mask$ = {mask}", f"loss = ({selected}).square().sum() + out.square().mean()")
