"""Programs that run twice. `EDITED(before, after)` marks what the user changes between the two runs."""

from generator.draft import rule
from generator.program import Place


def scale_loss(draft, factor):
    draft.add(Place.LOSS, f"loss = loss * {factor}")


@rule()
def same_again(draft):
    scale_loss(draft, "EDITED(1.5, 1.5)")


@rule()
def edited_constant(draft):
    scale_loss(draft, draft.pick("EDITED(1.5, 2.5)", "EDITED(2, 3)", "(1, 2)[EDITED(0, 1)]"))


@rule()
def edited_global(draft):
    setup, factor = draft.pick(
        ("WEIGHT$ = EDITED(1.5, 2.5)", "WEIGHT$"),
        ("WEIGHTS$ = dict(main=EDITED(1.5, 2.5))", "WEIGHTS$['main']"),
        ("class Config$:\n    weight = EDITED(1.5, 2.5)", "Config$.weight"),
        ("class Config$:\n    weight = EDITED(1.5, 2.5)", "Config$().weight"),
        ("choice$ = EDITED(torch.sin, torch.cos)", "choice$(loss)"),
    )
    draft.add(Place.SETUP, setup)
    scale_loss(draft, factor)


@rule()
def edited_default(draft):
    star = draft.pick("", "*, ")
    setup, factor = draft.pick(
        (f"def weight$({star}value=EDITED(1.5, 2.5)):\n    return value", "weight$()"),
        (f"class Weight$:\n    def get(self, {star}value=EDITED(1.5, 2.5)):\n        return value", "Weight$().get()"),
    )
    draft.add(Place.SETUP, setup)
    scale_loss(draft, factor)


def other_file(draft, is_installed):
    text, call = draft.pick(
        (r"def scale(x):\n    return x * EDITED(1.5, 2.5)", "scale(loss)"),
        (r"FACTOR = EDITED(1.5, 2.5)\ndef scale(x):\n    return x * FACTOR", "scale(loss)"),
        (r"def inner():\n    return EDITED(1.5, 2.5)\ndef scale(x):\n    return x * inner()", "scale(loss)"),
        (r"class Scale:\n    def of(self, x):\n        return x * EDITED(1.5, 2.5)", "Scale().of(loss)"),
    )
    draft.add(Place.SETUP, f"helpers$ = module_of('{text}', is_installed={is_installed})")
    draft.add(Place.LOSS, f"loss = helpers$.{call}")


@rule()
def edited_helper(draft):
    other_file(draft, is_installed=False)


@rule()
def other_release_of_a_library(draft):
    other_file(draft, is_installed=True)


@rule()
def patched_method(draft):
    patch = draft.pick("lambda self, x: x * EDITED(1.5, 2.5)", "EDITED(nn.Softsign.forward, nn.Tanh.forward)")
    draft.add(Place.SETTINGS, f"nn.Softsign.forward = {patch}")
    draft.add(Place.LAYERS, "self.patched$ = nn.Softsign()")
    draft.add(Place.FORWARD, "hidden = self.patched$(hidden)")


@rule()
def other_setting_of_torch(draft):
    setting, question = draft.pick(
        ("torch.backends.cudnn.benchmark = EDITED(False, True)", "torch.backends.cudnn.benchmark"),
        ("torch.backends.mha.set_fastpath_enabled(EDITED(True, False))", "torch.backends.mha.get_fastpath_enabled()"),
        ("torch.set_num_threads(EDITED(1, 2))", "torch.get_num_threads() == 1"),
        ("torch.set_default_dtype(EDITED(torch.float32, torch.float64))", "torch.ones(()).dtype == torch.float32"),
    )
    draft.add(Place.SETTINGS, setting)
    scale_loss(draft, f"(1.5 if {question} else 2.5)")
