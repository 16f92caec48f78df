"""What capture raises. Unlike the rest of this package, it imports with any release of torch."""

OPTIMIZER = "optimizer: "  # Starts a reason that costs only the update, and so is no cause for a warning.
COMPUTES_WITH_AN_ITEM = "it computes with a value from .item()"
MAY_RAISE_ON_AN_ITEM = "its arithmetic on a value from .item() could raise, so Python waits for the value"


class UncapturableError(Exception):
    """The step is not one graph. Nothing of it has run."""

    def __init__(self, reason: str, *, worth_pieces: bool = True, maybe_users_error: bool = False) -> None:
        super().__init__(reason)
        self.worth_pieces, self.maybe_users_error = worth_pieces, maybe_users_error
