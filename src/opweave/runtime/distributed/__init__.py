"""Internal. Communication between ranks, on torch.distributed."""
