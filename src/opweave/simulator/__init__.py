"""Internal. Predicts a plan's timeline."""
