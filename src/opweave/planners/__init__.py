"""Decides where and when operators run, one planning method per file. Internal."""
