"""Runs stream programs on a GPU. Only `device.py` and `streams.py` call CUDA. Internal."""
