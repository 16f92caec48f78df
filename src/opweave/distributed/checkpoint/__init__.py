"""Checkpoints in the format of `torch.distributed.checkpoint`, and the files that `weights=` reads."""
