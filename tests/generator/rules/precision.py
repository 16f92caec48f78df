"""Types other than a float64 model, in which rounding hides the least."""

from generator.draft import rule
from generator.program import Place


@rule(4)
def single_precision(draft):
    draft.add(Place.SETTINGS, "dtype = torch.float32")


@rule()
def double_by_default(draft):
    draft.add(Place.SETTINGS, "torch.set_default_dtype(torch.float64)")


@rule(0.5)
def autocast(draft):
    draft.add(Place.SETTINGS, "dtype = torch.float32")
    draft.add(Place.LAYERS, "self.narrow$ = nn.Linear(4, 4)")
    draft.add(
        Place.FORWARD,
        """
        with torch.autocast("cpu", dtype=torch.bfloat16):
            hidden = hidden + self.narrow$(hidden)
        """,
    )
