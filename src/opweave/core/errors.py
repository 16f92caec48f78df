"""The errors and warnings that opweave raises itself."""


class OpweaveError(RuntimeError):
    """Bad input, or a fallback that `strict=True` forbids."""


class OpweaveWarning(UserWarning):
    """Training goes on correctly, but something could not be scheduled."""


class InvalidPlanError(OpweaveError):
    """The checker refused a plan."""
