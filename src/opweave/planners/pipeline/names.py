"""The choices, apart from their code, so that listing them loads nothing."""

PIPELINE_SCHEDULES = ("auto", "gpipe", "1f1b", "fast-forward", "modulo")
