"""The model and the training behind `opweave demo`. Internal."""
