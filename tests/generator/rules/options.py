"""How opweave is asked to run the step."""

from generator.draft import rule
from generator.program import Place


@rule(2)
def strict(draft):
    draft.add(Place.OPTIONS, "strict=True")


@rule(3)
def two_threads(draft):
    """Operators then run side by side, so that a missing dependency can show."""
    draft.add(Place.SETTINGS, "torch.set_num_threads(2)")
    if draft.chance(0.3):
        draft.add(Place.OPTIONS, f'schedule="{draft.pick("width", "hill-climb")}"')


@rule(0.5)
def deterministic(draft):
    draft.add(Place.SETTINGS, "torch.use_deterministic_algorithms(True)")


@rule()
def reproducible(draft):
    """Every rewrite and kernel then runs from the first scheduled call on."""
    draft.add(Place.SETTINGS, 'os.environ["OPWEAVE_REPRODUCIBLE"] = "1"')


@rule()
def backend_on_the_model(draft):
    draft.add(Place.BACKEND_TARGET, "model")


@rule(2)
def clipping(draft):
    most = draft.pick(0.1, 1.0)
    draft.add(Place.STEP_OPTIONS, f"clip_grad_norm={most}")
    draft.add(Place.UPDATE, draft.keep(f"nn.utils.clip_grad_norm_(model.parameters(), {most})"), "optimizer.step()")


@rule()
def accumulation(draft):
    calls = draft.pick(2, 3)
    draft.add(Place.STEP_OPTIONS, f"accumulate={calls}")
    draft.add(Place.BEFORE_CALL, f"updates$ = call % {calls} == {calls - 1}")
    draft.add(Place.ZERO, "pass")
    draft.add(Place.BACKWARD, f"(loss / {calls}).backward()")
    draft.add(Place.UPDATE, "if updates$:\n    optimizer.step()\n    optimizer.zero_grad()")


@rule()
def gradient_scaler(draft):
    draft.add(Place.SETUP, 'scaler$ = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=3)')
    draft.add(Place.STEP_OPTIONS, "grad_scaler=scaler$")
    draft.add(Place.BACKWARD, "scaler$.scale(loss).backward()")
    if draft.chance(0.5):
        draft.add(Place.UPDATE, "scaler$.unscale_(optimizer)", "nn.utils.clip_grad_norm_(model.parameters(), 1.0)")
    draft.add(Place.UPDATE, "scaler$.step(optimizer)", "scaler$.update()")
    draft.between_calls("y[0, 0] = math.inf", place=Place.BATCH)
