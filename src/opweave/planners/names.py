"""The names of methods, apart from their code, so that listing them loads nothing."""

AUTO = "auto"
PARTITIONERS = ("hash", "batch-split", "critical-path", "mite", "dfs", "heft")
SCHEDULERS = ("fifo", "pct", "msr")
PIPELINE_SCHEDULES = (AUTO, "gpipe", "1f1b", "fast-forward", "modulo")
PULL_ORDERS = (AUTO, "arrival", "tic", "tac", "reverse")
STRATEGIES = ("async-ps", "sync-ps", "all-reduce", "pipeline")
