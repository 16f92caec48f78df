"""The strategies that spread a TrainStep over ranks. Internal."""
