"""Communication between ranks, on torch.distributed. Internal."""
