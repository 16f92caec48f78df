"""Runs stream programs on a GPU. Only `device.py` calls CUDA. Internal."""
