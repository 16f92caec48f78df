"""The names of methods, apart from their code, so that listing them loads nothing."""

AUTO = "auto"
PARTITIONERS = ("hash", "batch-split", "critical-path", "mite", "dfs", "heft")
SCHEDULERS = ("fifo", "pct", "msr")
PULL_ORDERS = (AUTO, "arrival", "tic", "tac", "reverse")
STRATEGIES = ("async-ps", "sync-ps", "all-reduce", "pipeline")
SINGLE, MODEL_PARALLEL = "single", "model-parallel"
ADVISED_STRATEGIES = (SINGLE, "all-reduce", "pipeline", MODEL_PARALLEL, "sync-ps", "async-ps")  # Simplest first.
