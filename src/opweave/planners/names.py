"""The names of methods, for callers that must not yet import the planners."""

PULL_ORDERS = ("auto", "arrival", "tic", "tac", "reverse")
STRATEGIES = ("async-ps", "sync-ps", "all-reduce", "pipeline")
