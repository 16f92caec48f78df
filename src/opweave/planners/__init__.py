"""Internal. One planning method per file."""
