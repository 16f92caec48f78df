"""`Pipeline` and `ModelParallel`: each rank has a part of the model."""
