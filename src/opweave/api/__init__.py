"""What users call: `TrainStep`, `opweave.compile` and the `torch.compile` backend."""
