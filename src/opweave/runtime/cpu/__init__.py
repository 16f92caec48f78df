"""The native CPU executor. Internal."""
