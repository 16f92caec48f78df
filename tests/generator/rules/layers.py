"""What the model has before its head."""

from generator.draft import rule
from generator.program import Place


def _insert(draft, layer, call="self.layer$(hidden)"):
    draft.add(Place.LAYERS, f"self.layer$ = {layer}")
    draft.add(Place.FORWARD, f"hidden = {call}")


@rule(3)
def batch_norm(draft):
    _insert(draft, f"nn.BatchNorm1d(4{draft.pick('', '', ', momentum=0.5', ', affine=False', ', momentum=None')})")


@rule(3)
def dropout(draft):
    _insert(draft, f"nn.Dropout({draft.pick(0.1, 0.5)})")


@rule(2)
def plain_layer(draft):
    layer = draft.pick("nn.LayerNorm(4)", "nn.Linear(4, 4)", "nn.GELU()", "nn.ReLU()", "nn.PReLU()", "nn.Softmax(1)")
    _insert(draft, layer, draft.pick("self.layer$(hidden)", "hidden + self.layer$(hidden)"))


@rule()
def wide_layers(draft):
    """Wide enough for thin, turned and depth-split products. The last `tanh` keeps training from diverging."""
    width, rank = draft.pick(128, 136, 520), draft.pick(3, 16, 128)
    layers = f"nn.Linear(4, {width}), nn.Tanh(), nn.Linear({width}, {rank}), nn.Linear({rank}, {width})"
    rows = f"hidden * torch.linspace(0.5, 1.5, {draft.pick(1, 1, 64)}, dtype=hidden.dtype)[:, None, None]"
    _insert(
        draft, f"nn.Sequential({layers}, nn.Linear({width}, 4))", f"hidden + (self.layer$({rows}).mean(0) / 8).tanh()"
    )


@rule()
def convolution(draft):
    if draft.chance(0.5):
        channels, groups = draft.pick((2, 1), (2, 2), (4, 2))
        layer = f"nn.Conv1d({channels}, {channels}, 3, padding=1, groups={groups})"
        _insert(draft, layer, f"self.layer$(hidden.view(len(x), {channels}, -1)).flatten(1)")
    else:
        pooled = "F.max_pool2d(self.layer$(hidden.view(-1, 1, 2, 2)), 2).flatten(1)"
        _insert(draft, "nn.Conv2d(1, 4, 3, padding=1)", pooled)


@rule()
def embedding(draft):
    option = draft.pick("", "", ", padding_idx=0", ", max_norm=1.0")
    _insert(draft, f"nn.Embedding(4, 4{option})", "hidden + self.layer$(x.argmax(1))")


@rule()
def recurrent(draft):
    if draft.chance(0.25):
        _insert(draft, "nn.GRUCell(4, 4)", "self.layer$(x, hidden)")
        return
    sizes = draft.pick("4, 4", "4, 4, bias=False", "4, 2, 2, dropout=0.2, bidirectional=True", "4, 4, batch_first=True")
    call = draft.pick("self.layer$(hidden)[0]", "self.layer$(torch.stack([hidden, x], 1))[0].sum(1)")
    _insert(draft, f"nn.{draft.pick('LSTM', 'GRU')}({sizes})", call)


@rule()
def attention(draft):
    keys = "hidden[None, None]"
    options = draft.pick("", ", dropout_p=0.2", ", dropout_p=0.2, is_causal=True", ", (x @ x.T)[None, None] > -1, 0.5")
    by_hand = "F.dropout((hidden[None] @ x.T[None] * 0.5).softmax(-1), 0.2) @ hidden[None]"
    fused = f"F.scaled_dot_product_attention({keys}, {keys}, x[None, None]{options})[0]"
    draft.add(Place.FORWARD, f"hidden = ({draft.pick(fused, fused, by_hand)})[0]")


@rule()
def shared_weight(draft):
    if draft.chance(0.5):
        draft.add(Place.FORWARD, "hidden = (hidden @ self.mix).sin()")
    else:
        _insert(draft, "nn.Linear(4, 4)")
        draft.add(Place.LAYERS, "self.layer$.weight = self.mix")


@rule()
def untrained_weight(draft):
    draft.add(Place.LAYERS, draft.pick("self.spare$ = nn.Linear(2, 2)", "self.mix.requires_grad_(False)"))


@rule(2)
def running_buffer(draft):
    draft.add(Place.LAYERS, 'self.register_buffer("mean$", torch.zeros(4))')
    update = draft.pick(
        "self.mean$.lerp_(hidden.detach().mean(0), 0.1)",
        "self.mean$ = 0.9 * self.mean$ + 0.1 * hidden.detach().mean(0)",
        "self.mean$ += 0.125",
    )
    draft.add(Place.FORWARD, update, "hidden = hidden - self.mean$")


@rule()
def noise(draft):
    drawn = draft.pick("torch.randn_like(hidden)", "torch.rand(4)", "torch.randint(3, (4,))", "torch.randperm(4)")
    draft.add(Place.FORWARD, f"hidden = hidden + 0.1 * {drawn}")


@rule(0.5)
def recomputed(draft):
    _insert(draft, "nn.Dropout(0.25)", "checkpoint.checkpoint(self.layer$, hidden.sin(), use_reentrant=False)")


@rule()
def writes_in_place(draft):
    write = draft.pick("hidden[:, 0] = 0", "hidden.relu_()", "hidden[1:] += x[:-1]", "hidden.t()[1].mul_(3)")
    draft.add(Place.FORWARD, "hidden = hidden * 2", write)
