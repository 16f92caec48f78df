"""Results of the model that reach only some of its weights and inputs."""

from generator.draft import block, rule
from generator.program import Place


@rule(2)
def second_head(draft):
    """Its result leaves the model beside the main one. It gets a backward pass of its own always, at times or never."""
    source = draft.pick("x", "x / 3", "hidden.detach()")
    draft.add(Place.LAYERS, "self.side$ = nn.Linear(4, 2)")
    draft.add(Place.FORWARD, f"self.result$ = self.side$({source}).tanh()")
    draft.add(Place.BACKEND_TARGET, draft.pick("model", "loss_fn"))
    if draft.chance(0.5):
        draft.add(Place.SETUP, "model.side$.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))")
    backward = "model.result$.square().sum().backward()"
    use = draft.pick("pass", "pass", backward, block(f"if {draft.sometimes()}:", backward))
    draft.add(Place.BACKWARD, use + "\nloss.backward()" if draft.chance(0.5) else "loss.backward()\n" + use)


@rule(2)
def state_that_the_model_detaches(draft):
    draft.add(Place.LAYERS, "self.cell$, self.state$ = nn.Linear(4, 4), torch.zeros(4, dtype=dtype)")
    draft.add(Place.FORWARD, "self.state$ = self.cell$(self.state$.detach() + hidden.mean(0)).tanh()")
    draft.add(Place.FORWARD, draft.pick("hidden = hidden + self.state$", "pass"))
    draft.add(Place.BACKEND_TARGET, draft.pick("model", "loss_fn"))
