"""Internal. The native CPU executor."""
