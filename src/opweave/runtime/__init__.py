"""Internal. Runs plans."""
