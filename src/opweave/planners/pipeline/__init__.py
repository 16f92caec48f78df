"""Cuts layers into stages, and orders their micro-batches. Internal."""
