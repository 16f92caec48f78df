"""Internal. The strategies that spread a TrainStep over ranks."""
