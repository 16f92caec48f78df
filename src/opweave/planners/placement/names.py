"""The choices, apart from their code, so that listing them loads nothing."""

PARTITIONERS = ("hash", "batch-split", "critical-path", "mite", "dfs", "heft")
SCHEDULERS = ("fifo", "pct", "msr")
AUTO = "auto"
