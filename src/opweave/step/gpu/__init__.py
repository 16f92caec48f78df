"""Internal. `TrainStep` on one GPU."""
